"""Data in the forms that people have: file formats, layouts of folders, forms of rows, and very long lines."""

import bz2
import csv
import gzip
import json
import lzma
import random
import subprocess
import sys

import datasets
import pandas
import pyarrow.feather
import pyarrow.parquet
import pytest

from vbtrain import InputError
from vbtrain.config.explain import ConfigLocations
from vbtrain.config.load import make_config
from vbtrain.run import tokenizer as run_tokenizer
from vbtrain.tasks.lm import records, windows
from vbtrain.tasks.lm.data import Source, language_data
from vbtrain.tasks.lm.tokenizer import extended_tokenizer, load_tokenizer

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<end>\n{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
PAIRS = [("Who, me?", 'Say "yes";\nthen go.'), ("2024-01-02", "007"), ("NA", "null"), ("é 😀", " 1.50")]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(name, **arguments):
    return say("assistant", "", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


CHATS = [{"messages": [say("user", question), say("assistant", answer)]} for question, answer in PAIRS]
TOOL_CHATS = [
    {"messages": [say("user", "a"), calling("f", x=1), say("tool", "r"), say("assistant", "b")], "tools": [{"f": "x"}]},
    {"messages": [say("user", "c"), calling("g", y="z")], "tools": [{"g": "y"}]},
    {"messages": [say("user", "d"), say("assistant", "bad", weight=0), say("user", "e"), say("assistant", "good")]},
]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else jsonl(content))
    return str(path)


@pytest.fixture
def chat(tmp_path):
    template = write(tmp_path / "chat.jinja", TEMPLATE.encode())

    def load(path, split="train", **options):
        options = {"chat_template": template, "add_tokens": ["<end>"], "val_fraction": 0} | options
        dataset = language_data("chat", split, "bytes", path if isinstance(path, list | None) else str(path), **options)
        return texts(dataset, extended_tokenizer("bytes", template, ["<end>"]))

    return load


def texts(dataset, tokenizer=None):
    """Return the input and the learnt targets of each sample."""
    decode = (tokenizer or load_tokenizer("bytes")).decode
    samples = [dataset[index] for index in range(len(dataset or ()))]
    return [(decode(each["input_ids"]), decode(each["targets"][each["targets"] >= 0])) for each in samples]


def documents(path, split="train", **options):
    dataset = language_data("documents", split, "bytes", str(path), **{"val_fraction": 0} | options)
    return [text for text, _ in texts(dataset)]


EXPECTED = [(f"user:{question}<end>\nassistant:{answer}", f"{answer}<end>") for question, answer in PAIRS]


def write_csv(path, rows, **options):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)), **options)
        writer.writeheader()
        writer.writerows(
            {key: each if isinstance(each, str) else json.dumps(each) for key, each in row.items()} for row in rows
        )


def table(rows):
    return pyarrow.Table.from_struct_array(pyarrow.array(rows))


def with_json_type(rows):
    features = datasets.Features({"messages": datasets.List(datasets.Json()), "tools": datasets.List(datasets.Json())})
    return datasets.Dataset.from_list([{"tools": None} | row for row in rows], features=features)


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


WRITERS = {
    "a.jsonl": write,
    "a.json": lambda path, rows: write(path, json.dumps(rows).encode()),
    "indented.json": lambda path, rows: write(path, json.dumps(rows, indent=2, ensure_ascii=False).encode("utf-8-sig")),
    "objects.json": lambda path, rows: write(path, "\r\n".join(json.dumps(row, indent=1) for row in rows).encode()),
    "a.json.gz": lambda path, rows: write(path, gzip.compress(json.dumps(rows).encode())),
    "a.jsonl.bz2": lambda path, rows: write(path, bz2.compress(jsonl(rows))),
    "A.JSONL.XZ": lambda path, rows: write(path, lzma.compress(jsonl(rows))),
    "a.jsonl.zst": lambda path, rows: write(path, zstd(jsonl(rows[:1])) + zstd(jsonl(rows[1:]))),
    "a.csv": write_csv,
    "semicolons.csv": lambda path, rows: write_csv(path, rows, delimiter=";"),
    "a.tsv": lambda path, rows: write_csv(path, rows, delimiter="\t"),
    "pandas.csv": lambda path, rows: pandas.DataFrame(rows).to_csv(path),
    "a.parquet": lambda path, rows: pyarrow.parquet.write_table(table(rows), path),
    "json.parquet": lambda path, rows: with_json_type(rows).to_parquet(path),
    "a.arrow": lambda path, rows: pyarrow.feather.write_feather(table(rows), path),
    "saved": lambda path, rows: datasets.Dataset(table(rows)).save_to_disk(path, num_shards=2),
    "saved-json": lambda path, rows: with_json_type(rows).save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_same_chats_give_the_same_tokens_from_every_format(tmp_path, chat, name, monkeypatch):
    monkeypatch.setattr(records, "_TEXT_BYTES", 7)  # so that an array is read in many pieces
    WRITERS[name](tmp_path / name, CHATS + TOOL_CHATS)
    found = chat(tmp_path / name)
    assert found[:4] == EXPECTED and found == chat(write(tmp_path / "plain.jsonl", CHATS + TOOL_CHATS))
    assert [learnt for _, learnt in found[4:]] == [
        '{"name": "f", "arguments": {"x": 1}}<end>b<end>',
        '{"name": "g", "arguments": {"y": "z"}}<end>',
        "good<end>",
    ]


FORMS = {
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "spreadsheet": lambda q, a: {"Instruction": q, "OUTPUT ": a},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "lists": lambda q, a: {"prompt": [say("user", q)], "completion": [say("assistant", a)]},
    "parts": lambda q, a: {
        "messages": [
            say("user", [{"type": "text", "text": q[:1]}, {"type": "text", "text": q[1:]}]),
            say("assistant", [{"type": "text", "text": a}]),
        ]
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_row_gives_the_same_tokens(tmp_path, chat, form):
    for name in ("a.json", "a.csv", "a.parquet"):
        WRITERS[name](tmp_path / name, [FORMS[form](*pair) for pair in PAIRS])
        assert chat(tmp_path / name) == EXPECTED


def test_the_further_keys_of_alpaca_and_sharegpt(tmp_path, chat):
    alpaca = {"system": "s", "history": [["h", "i"]], "instruction": "a", "input": "b", "output": 4}
    turns = [
        ("human", "a"),
        ("function_call", '{"name": "f", "arguments": {"x": 1}}'),
        ("observation", "r"),
        ("gpt", "b"),
    ]
    sharegpt = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": '[{"f": "x"}]'}
    assert chat(write(tmp_path / "a.jsonl", [alpaca, sharegpt])) == [
        ("system:s<end>\nuser:h<end>\nassistant:i<end>\nuser:a\n\nb<end>\nassistant:4", "i<end>4<end>"),
        *chat(write(tmp_path / "b.jsonl", TOOL_CHATS[:1])),
    ]


def test_map_converts_and_drops_rows_and_an_edit_to_it_is_noticed(tmp_path, chat, caplog):
    caplog.set_level("INFO")
    path = write(tmp_path / "a.jsonl", [{"q": question, "a": answer} for question, answer in [("x", ""), *PAIRS]])
    code = "def row(raw):\n    return {'prompt': raw['q'], 'completion': raw['a']} if raw['a'] else None\n"
    reference = write(tmp_path / "task.py", code.encode()) + ":row"
    assert chat(path, map=reference) == EXPECTED and "1 of 5 chats are dropped by `map`" in caplog.text
    assert chat(None, sources=[Source(path=path, map=reference)]) == EXPECTED
    write(tmp_path / "task.py", b"def row(raw):\n    return raw['question']\n")
    for name in [name for name in sys.modules if name.startswith("vbtrain_user_")]:
        del sys.modules[name]  # as in the next run
    with pytest.raises(InputError, match=r"a.jsonl, line 1: `map` raised KeyError: 'question' \(in .*task.py, line 2"):
        chat(path, map=reference)
    upper = write(tmp_path / "upper.py", b"def row(raw):\n    return raw['text'].upper()\n") + ":row"
    assert documents(write(tmp_path / "a.txt", b"ab\r\ncd"), map=upper) == ["AB\nCD"]


def test_a_csv_file_as_people_type_it(tmp_path, chat):
    typed = b'Export of Monday\n\nid, prompt, completion\n1, "Who, me?", Yes\n,,\nid, prompt, completion\n2, a, b,\n'
    assert [learnt for _, learnt in chat(write(tmp_path / "a.csv", typed))] == ["Yes<end>", "b<end>"]


def test_globs_and_lists_of_paths(tmp_path, chat):
    folder = tmp_path / "data [v2]"
    paths = [write(folder / f"{n // 2}/part-{n}.jsonl", [row]) for n, row in enumerate(CHATS)]
    write(folder / "0/other.jsonl", CHATS)
    assert chat(folder / "**/part-*.jsonl") == chat(paths) == chat([str(folder / "0/part-?.*"), str(folder / "1")])
    assert chat(paths[::-1]) == EXPECTED[::-1] and chat(paths[0], "val", val_path=paths[2:]) == EXPECTED[2:]
    with pytest.raises(InputError, match=r"there is no file or folder .*\*\.csv"):
        chat(folder / "*.csv")


def write_split(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".txt":
        path.write_text(text)
    else:
        WRITERS[f"a{path.suffix}"](path, [{"text": text}])


@pytest.mark.parametrize(
    "layout",
    ["data/{}-00000-of-00001.parquet", "{}-00000.parquet", "{}.jsonl", "{}/a.csv", "wiki.{}.txt"],
)
def test_only_the_training_split_of_a_folder_is_trained_on(tmp_path, layout):
    folder = tmp_path / "data"
    for split in ("train", "validation", "test"):
        write_split(folder / layout.format(split), split)
    write(folder / "README.md", b"---\nlicense: mit\n---\n" + b"About this data set. " * 999)
    write(folder / "dataset_infos.json", b"{}")
    found = [documents(folder, split, val_fraction=0.5) for split in ("train", "val", "test")]
    assert found == [["train"], ["validation"], ["test"]]
    assert documents(folder / layout.format("test"), "val", val_path=str(folder)) == ["validation"]


def test_a_card_names_subsets_and_splits(tmp_path):
    card = """---
configs:
- {config_name: en, data_files: [{split: train_sft, path: en/a*}, {split: test_sft, path: en/b*}]}
- {config_name: fr, data_files: [{split: train, path: fr/a*}]}
---
"""
    write(tmp_path / "data/README.md", card.encode())
    for name in ("en/a", "en/b", "fr/a"):
        write_split(tmp_path / f"data/{name}.parquet", name)
    with pytest.raises(InputError, match=r"\['en', 'fr'\].*`subset`"):
        documents(tmp_path / "data")
    with pytest.raises(
        InputError, match=r"splits \['test_sft', 'train_sft'\], and no 'train'.*`splits: {train: NAME}`"
    ):
        documents(tmp_path / "data", subset="en")
    chosen = {"subset": "en", "splits": {"train": "train_sft", "val": "test_sft"}}
    assert [documents(tmp_path / "data", split, **chosen) for split in ("train", "val")] == [["en/a"], ["en/b"]]
    assert documents(tmp_path / "data", subset="fr") == ["fr/a"]


def test_saved_splits_and_a_validation_set_that_is_held_out(tmp_path):
    splits = {"train": ["aa", "bb", "cc", "dd"], "test": ["tt"]}
    saved = {name: datasets.Dataset.from_dict({"text": rows}) for name, rows in splits.items()}
    datasets.DatasetDict(saved).save_to_disk(tmp_path / "saved")
    found = [documents(tmp_path / "saved", split, val_fraction=0.25) for split in ("train", "val", "test")]
    assert found == [["aa", "bb", "cc"], ["dd"], ["tt"]]


def test_a_folder_that_is_no_data_set_is_read_whole_and_an_unclear_one_is_refused(tmp_path):
    for folder, names in {
        "code": ["README.md", "test/a.py", "train.py", "train.txt"],
        "books": ["emma.txt", "night train.txt"],
        "tales": ["emma.txt", "the test.txt"],
    }.items():
        for name in names:
            write(tmp_path / folder / name, name.encode())
        assert documents(tmp_path / folder) == names
    for name in ("all", "test"):
        write_split(tmp_path / f"rows/{name}.jsonl", name)
    with pytest.raises(InputError, match=r"unclear where all.jsonl belongs"):
        documents(tmp_path / "rows")
    assert documents(tmp_path / "rows/*") == ["all", "test"]


GOOD = b'{"prompt": "a", "completion": "b"}'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b"[\n" + GOOD + b',\n{"prompt":\n oops}]', r"a.json, line 4 \(item 2\): not valid JSON"),
        ("a.json", b"[" + GOOD + b",\n" + GOOD, r"line 2 \(item 3\): not valid JSON \(the array is not closed"),
        ("a.json", b"[" + GOOD + b", 7]", r"line 1 \(item 2\): a int is no object"),
        ("a.json", b"[" + GOOD + b',\n\n{"prompt": "\xff"}]', r"line 3 \(item 2\): this is not UTF-8"),
        ("a.json", b"[" + GOOD + b',\n{"q": 1}]', r"line 2 \(item 2\): a chat is a row .* \['q'\].*`map`"),
        ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\n', "a.csv, line 4: the row has 3 cells"),
        ("a.csv", b'Title\n\nprompt,completion\na,"b\nc,d\n', "a.csv, line 4: not valid CSV"),
        ("a.csv", b"prompt,completion\na,b\n\xe9,c\n", "a.csv, line 3: this is not UTF-8"),
        ("a.csv", b"prompt,completion,prompt\n", "line 1: two columns are named 'prompt'"),
        ("a.jsonl.zst", zstd((GOOD + b"\n") * 9)[:-5], "a.jsonl.zst cannot be read"),
        ("a.jsonl.gz", GOOD, "a.jsonl.gz cannot be read"),
        ("a.parquet", GOOD, "a.parquet cannot be read"),
        ("a.txt", GOOD, "a.txt: a chat is a row"),
        ("a.json", b"[]", "a.json has nothing to learn from"),
        (
            "a.jsonl",
            [{"messages": [say("user", [{"type": "image"}])]}],
            "line 1: message 1 has a part that is not text",
        ),
        ("a.jsonl", [{"messages": [say("user", "a"), say("assistant", "b", weight=0.5)]}], "It must be 0 or 1"),
        ("a.jsonl", [{"messages": [say("user", "a"), say("assistant", "b", weight=0)]}], "1 of 1 chats have only"),
    ],
    ids=range(17),
)
def test_a_bad_row_is_named(tmp_path, chat, name, content, message):
    with pytest.raises(InputError, match=message):
        chat(write(tmp_path / name, content))


def test_a_bad_row_of_a_table_is_named(tmp_path, chat):
    WRITERS["a.parquet"](tmp_path / "a.parquet", [*CHATS, {"messages": None}])
    with pytest.raises(InputError, match=r"a.parquet, row 5: a chat is a row"):
        chat(tmp_path / "a.parquet")


def test_a_base_model_needs_a_template_and_takes_one_with_its_tokens(tmp_path):
    path = write(tmp_path / "a.jsonl", CHATS)
    with pytest.raises(InputError, match=r"no chat template. Set `chat_template`"):
        language_data("chat", "train", "bytes", path)
    with pytest.raises(InputError, match="only the Jinja text"):
        extended_tokenizer("bytes", write(tmp_path / "tokenizer_config.json", [{"chat_template": TEMPLATE}]))
    lender = extended_tokenizer("bytes", write(tmp_path / "chat.jinja", TEMPLATE.encode()), ["<unused>", "<end>"])
    lender.save_pretrained(tmp_path / "instruct")
    arguments = {"path": path, "tokenizer": "bytes", "chat_template": "instruct", "add_tokens": ["<tool>"]}
    raw = {"model": "mlp", "data": {"name": "chat", "args": arguments}, "batch": 1, "stop": "1 steps"}
    config, _ = make_config(raw, [], ConfigLocations("the test"), tmp_path)
    tokenizer = run_tokenizer.build_tokenizer(config)
    assert tokenizer.convert_tokens_to_ids(["<end>", "<tool>"]) == run_tokenizer.added_token_ids(config) == [257, 258]
    assert run_tokenizer.end_token_ids(config) == run_tokenizer.template_token_ids(config) == [257]
    dataset = language_data("chat", "train", **config.data.args)
    assert texts(dataset, tokenizer) == EXPECTED and dataset.classes == 259 and len(load_tokenizer("bytes")) == 257


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet", "a.txt"])
def test_a_row_above_the_limit_is_refused_by_its_place(tmp_path, name, monkeypatch):
    monkeypatch.setattr(records, "LONGEST_ROW", 1 << 20)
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


def test_tool_calls_and_tools_that_are_stored_as_json_texts(tmp_path, chat):
    def as_text(message):
        return message | {"tool_calls": json.dumps(message.get("tool_calls", []))}

    row = {"messages": list(map(as_text, TOOL_CHATS[0]["messages"])), "tools": ['{"f": "x"}']}
    assert chat(write(tmp_path / "a.jsonl", [row])) == chat(write(tmp_path / "b.jsonl", TOOL_CHATS[:1]))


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
