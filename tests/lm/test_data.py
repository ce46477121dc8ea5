"""Reading, tokenising, caching, packing and mixing."""

import copy
import gzip
import json
import multiprocessing
import os
import random
import signal
from collections import Counter

import numpy as np
import pytest

from lab.processes import wait_until
from vbtrain import InputError
from vbtrain.schedule.sampling import SampleOrder
from vbtrain.tasks.lm import cache
from vbtrain.tasks.lm.data import Source, language_data
from vbtrain.tasks.lm.tokenizer import load_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RNG = random.Random(0)
TEXTS = ["".join(RNG.choices("abc é\n", k=RNG.choice([3, 9, 20, 70]))) + "." for _ in range(60)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def documents(path, split="train", **options):
    return language_data("documents", split, "bytes", str(path), **{"context": 32, "val_fraction": 0} | options)


def learnt(dataset, tokenizer="bytes"):
    targets = [dataset[index]["targets"] for index in range(len(dataset))]
    return [load_tokenizer(tokenizer).decode(each[each >= 0]) for each in targets]


def test_every_format_gives_the_same_tokens(tmp_path):
    import pyarrow.parquet

    plain = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS])
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS, "id": range(60)}), tmp_path / "a.parquet")
    (tmp_path / "folder/.hidden").mkdir(parents=True)
    for number, text in enumerate(TEXTS):
        (tmp_path / f"folder/{number:02d}.txt").write_text(text)
    (tmp_path / "folder/.hidden/x.txt").write_text("no")
    assert len({documents(tmp_path / name).digest for name in ("a.jsonl", "a.jsonl.gz", "a.parquet", "folder")}) == 1
    assert documents(plain).counts.take(np.arange(len(documents(plain)))).sum() == len("".join(TEXTS).encode())
    parts = [documents(plain, split, val_fraction=0.25, context=999) for split in ("train", "val")]
    assert list(map(len, parts)) == [45, 15] and sorted(learnt(parts[0]) + learnt(parts[1])) == sorted(
        learnt(documents(plain, context=999))
    )


def test_packing_keeps_each_piece_whole_and_restarts_its_positions(tmp_path, caplog):
    caplog.set_level("INFO")
    path = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS])

    def pieces(dataset):
        for sample in map(dataset.__getitem__, range(len(dataset))):
            assert len(sample["input_ids"]) <= 32
            starts = np.flatnonzero(sample["position_ids"] == 0)[1:]
            yield from (each.tobytes() for each in np.split(np.stack(list(sample.values()), 1), starts))

    packed, loose = documents(path, pack=True), documents(path)
    assert Counter(pieces(packed)) == Counter(pieces(loose))
    assert packed.lengths.take(np.arange(len(packed))).mean() > 30
    assert f"{sum(len(text.encode()) > 32 for text in TEXTS)} of 60 documents are longer" in caplog.text


def test_a_mixture_holds_its_weights_in_every_block_and_repeats_no_sample_early(tmp_path):
    paths = [write_rows(tmp_path / f"{n}.jsonl", [{"text": n * 5}] * size) for n, size in (("a", 900), ("b", 70))]
    sources = [Source(path=path, weight=weight) for path, weight in zip(paths, (3, 1), strict=True)]
    mixture = language_data("documents", "train", "bytes", sources=sources, val_fraction=0)
    drawn = SampleOrder(mixture, 5, True)(range(3000))
    assert ((drawn >= 900).reshape(3, 1000).sum(1) == 250).all()
    assert len(set(drawn[drawn < 900][:900])) == 900 and len(set(drawn[drawn >= 900][70:140])) == 70
    assert (SampleOrder(mixture, 5, True)(range(990, 2010)) == drawn[990:2010]).all()


def test_only_answers_are_learnt_in_every_form(tmp_path, caplog):
    user, answer = ({"role": role, "content": text} for role, text in (("user", "Hi"), ("assistant", "Ave!")))
    chats = [{"messages": [user, answer, user, answer | {"content": "Vale."}]}, {"prompt": "Hi", "completion": "Ave!"}]
    chats += [{"prompt": [user, answer, user], "completion": [answer]}, {"prompt": "Hi " * 99, "completion": "Late."}]
    path = write_rows(tmp_path / "a.jsonl", chats)
    dataset = language_data("chat", "train", SMOL, path, context=99)
    assert learnt(dataset, SMOL) == ["Ave!<|im_end|>Vale.<|im_end|>", "Ave!<|im_end|>", "Ave!<|im_end|>"]
    theirs = load_tokenizer(SMOL).apply_chat_template(chats[0]["messages"])["input_ids"]
    assert dataset[0]["input_ids"].tolist() == theirs[:-2] and "1 of 4 chats have no answer" in caplog.text
    assert learnt(language_data("chat", "train", "bytes", write_rows(tmp_path / "b.jsonl", chats[1:2]))) == [
        "Ave!<|endoftext|>"
    ]


def test_tool_calls_are_learnt_and_a_strange_role_is_counted(tmp_path, caplog):
    tokenizer = copy.deepcopy(load_tokenizer("bytes"))
    tokenizer.chat_template = (
        "{{ tools[0].name if tools }};{% for m in messages %}{{ m.role }}:{{ m.content or m.tool_calls[0].name }};"
        "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    tokenizer.save_pretrained(name := str(tmp_path / "tokenizer"))
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]},
    ]
    row = {"messages": [*messages, {"role": "narrator", "content": "Ave"}], "tools": [{"name": "known"}]}
    dataset = language_data("chat", "train", name, path := write_rows(tmp_path / "a.jsonl", [row]))
    assert learnt(dataset) == ["f;<|endoftext|>"]
    assert tokenizer.decode(dataset[0]["input_ids"]).startswith("known;user:Hi")
    assert language_data("chat", "val", name, path) is None
    assert "1 of 1 chats have a role other" in caplog.text and "Raise `val_fraction`" in caplog.text


@pytest.mark.parametrize(
    ("kind", "line", "message"),
    [
        ("documents", b"{broken", "not valid JSON"),
        ("documents", b"[1]", "a list is not a JSON object"),
        ("documents", b'{"body": "x"}', "no text under 'text'"),
        ("documents", b'{"text": "\xff"}', "this is not UTF-8"),
        ("documents", rb'{"text": "\ud800"}', "the text has half"),
        ("chat", b'{"messages": [{"role": "user"}]}', "messages are a list"),
        ("chat", b'{"messages": [{"role": "user", "content": "x"}]}', "no message from the `assistant`"),
        ("chat", b'{"text": "x"}', "a chat is a row with"),
    ],
)
def test_a_bad_line_is_named(tmp_path, kind, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "a", "prompt": "a", "completion": "b"}\n\n' + line)
    with pytest.raises(InputError, match=f"a.jsonl, line 3: {message}"):
        language_data(kind, "train", SMOL, str(tmp_path / "a.jsonl"))
    assert not list(tmp_path.glob("tokens/*/"))


def test_the_cache_survives_a_kill_and_two_starts_and_notices_a_change(tmp_path, monkeypatch):
    path, fork = (
        write_rows(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS * 100]),
        multiprocessing.get_context("fork"),
    )
    whole = learnt(documents(path, cache=str(tmp_path / "other")))
    monkeypatch.setattr(cache, "_BLOCK_BYTES", 2000)
    (killed := fork.Process(target=documents, args=[path])).start()
    wait_until(lambda: list(tmp_path.glob("tokens/*.tmp/tokens")), "the cache to begin", pause=0.001)
    os.kill(killed.pid, signal.SIGKILL)
    killed.join()
    (other := fork.Process(target=documents, args=[path])).start()
    assert learnt(documents(path)) == whole
    other.join()
    (folder,) = tmp_path.glob("tokens/*/")
    (folder / "tokens").write_bytes(b"")
    assert other.exitcode == 0 and learnt(documents(path)) == whole
    assert learnt(documents(write_rows(tmp_path / "a.jsonl", [{"text": "new"}]))) == ["ew<|endoftext|>"]
