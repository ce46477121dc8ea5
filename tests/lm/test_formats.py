"""Data in the forms that people have: file formats, layouts of folders and forms of rows."""

import json
import sys

import datasets
import numpy as np
import pytest

from tests.support.datafiles import WRITERS, documents, texts, write, zstd
from vbtrain import InputError
from vbtrain.config.explain import ConfigLocations
from vbtrain.config.load import make_config
from vbtrain.run import tokenizer as run_tokenizer
from vbtrain.tasks.lm import records
from vbtrain.tasks.lm.data import Source, language_data
from vbtrain.tasks.lm.messages import read_chat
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


@pytest.fixture
def chat(tmp_path):
    template = write(tmp_path / "chat.jinja", TEMPLATE.encode())

    def load(path, split="train", **options):
        options = {"chat_template": template, "add_tokens": ["<end>"], "val_fraction": 0} | options
        dataset = language_data("chat", split, "bytes", path if isinstance(path, list | None) else str(path), **options)
        return texts(dataset, extended_tokenizer("bytes", template, ["<end>"]))

    return load


EXPECTED = [(f"user:{question}<end>\nassistant:{answer}", f"{answer}<end>") for question, answer in PAIRS]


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
        ("a.json", b"[" + GOOD + b", 7]", r"line 1 \(item 2\): a int is not a JSON object"),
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
    assert run_tokenizer.end_token_ids(config) == [257]
    dataset = language_data("chat", "train", **config.data.args)
    assert texts(dataset, tokenizer) == EXPECTED and dataset.classes == 259 and len(load_tokenizer("bytes")) == 257


def test_tool_calls_and_tools_that_are_stored_as_json_texts(tmp_path, chat):
    def as_text(message):
        return message | {"tool_calls": json.dumps(message.get("tool_calls", []))}

    row = {"messages": list(map(as_text, TOOL_CHATS[0]["messages"])), "tools": ['{"f": "x"}']}
    assert chat(write(tmp_path / "a.jsonl", [row])) == chat(write(tmp_path / "b.jsonl", TOOL_CHATS[:1]))


def test_messages_as_numpy_prints_them_into_a_cell():
    messages = [{"role": "user", "content": "It's {a} {b}?\n"}, {"role": "assistant", "content": 'A "} {" b'}]
    assert read_chat({"messages": str(np.array(messages))}).messages == messages
