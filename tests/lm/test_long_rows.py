"""Very long rows: the limit, the memory, and tokens that equal those of the whole text."""

import random
import subprocess
import sys

import pytest

from tests.support.datafiles import WRITERS, documents, texts, write
from vbtrain import InputError
from vbtrain.tasks.lm import records, windows
from vbtrain.tasks.lm.data import language_data


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet", "a.txt"])
def test_a_row_above_the_limit_is_refused_by_its_place(tmp_path, name, monkeypatch):
    monkeypatch.setattr(records, "MAX_ROW_BYTES", 1 << 20)
    rows = ["short", "a" * (3 << 20)]
    if name == "a.txt":
        write(tmp_path / name, "\n".join(rows).encode())
    else:
        WRITERS[name](tmp_path / name, [{"text": text} for text in rows])
    with pytest.raises(InputError, match=rf"{name}, (line|row) [123].*: a row or a line may be at most 1 MB"):
        documents(tmp_path / name)


def trained_tokenizer(kind, text):
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    makers = {"bytes": tokenizers.ByteLevelBPETokenizer, "pieces": tokenizers.SentencePieceBPETokenizer}
    tokenizer = (makers | {"unigram": tokenizers.SentencePieceUnigramTokenizer})[kind]()
    tokenizer.train_from_iterator([text], vocab_size=400, special_tokens=["<s>", "</s>"], show_progress=False)
    around = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", special_tokens=around)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.to_str()))


@pytest.mark.parametrize("kind", ["bytes", "pieces", "unigram"])
def test_a_long_text_has_the_tokens_that_it_has_as_a_whole(kind, monkeypatch):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdé中😀", k=rng.randint(1, 9))) for _ in range(300)]
    text = "".join(rng.choice(words) + rng.choice([" ", " ", "  ", "\n", "", ", "]) for _ in range(6000))
    tokenizer = trained_tokenizer(kind, text)
    monkeypatch.setattr(windows, "_WINDOW", 2000)
    whole = tokenizer(text)["input_ids"]
    assert windows.all_tokens(tokenizer, text, special=True).tolist() == whole
    first = windows.first_tokens(tokenizer, text, special=True, count=3000)
    assert first.ids.tolist() == whole[:3000]
    assert first.offsets.tolist() == [list(each) for each in tokenizer(text).encodings[0].offsets[:3000]]


def test_a_text_that_has_its_start_token_gets_no_second_one(tmp_path):
    tokenizer = trained_tokenizer("bytes", "ab")
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    path = write(tmp_path / "a.jsonl", [{"text": "ab"}, {"text": "<s>ab</s>"}])
    dataset = language_data("documents", "train", str(tmp_path / "tokenizer"), path, val_fraction=0)
    assert texts(dataset, tokenizer) == [("<s>ab", "ab</s>")] * 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["documents", "chat"])
def test_memory_is_proportional_to_a_long_line(tmp_path, kind):
    text = "lorem ipsum " * (10**7 // 12)
    path = write(tmp_path / "a.jsonl", [{"text": text, "prompt": "Say it.", "completion": text}])
    program = f"""
import psutil
from vbtrain.tasks.lm.data import language_data, extended_tokenizer
extended_tokenizer("bytes")
before = psutil.Process().memory_info().rss
dataset = language_data({kind!r}, "train", "bytes", {path!r}, cache={str(tmp_path)!r})
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(len(dataset), int(peak.split()[1]) * 1024 - before)
"""
    samples, growth = map(int, subprocess.check_output([sys.executable, "-c", program], timeout=250).split())
    assert samples == (-(-len(text) // 1024) if kind == "documents" else 1) and growth < 40 * len(text)
