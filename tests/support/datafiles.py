"""Write rows in every file format, and read back what `documents` makes of them."""

import bz2
import csv
import gzip
import json
import lzma

import datasets
import pandas
import pyarrow.feather
import pyarrow.parquet

from vbtrain.tasks.lm.data import language_data
from vbtrain.tasks.lm.tokenizer import load_tokenizer


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else jsonl(content))
    return str(path)


def texts(dataset, tokenizer=None):
    """Return the input and the learnt targets of each sample."""
    decode = (tokenizer or load_tokenizer("bytes")).decode
    samples = [dataset[index] for index in range(len(dataset or ()))]
    return [(decode(each["input_ids"]), decode(each["targets"][each["targets"] >= 0])) for each in samples]


def documents(path, split="train", **options):
    dataset = language_data("documents", split, "bytes", str(path), **{"val_fraction": 0} | options)
    return [text for text, _ in texts(dataset)]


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
