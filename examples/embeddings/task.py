"""Teach an embedding model to find the passage that answers a query."""

import importlib
import inspect
import json
import zlib
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.util import batch_to_device, cos_sim
from torch.nn.functional import cross_entropy

import vbtrain

MODULES = "argparse asyncio collections decimal email.message inspect logging mailbox pathlib tarfile unittest"


def model(name, **options):
    return SentenceTransformer(name, device="cpu", **options)  # vbtrain moves it to the worker's device


def data(split, path=None):
    """Return (query, passage) pairs from a JSON Lines file. Every tenth pair is held out."""
    if path:
        rows = [json.loads(line) for line in Path(path).read_text("utf-8-sig").splitlines() if line.strip()]
        pairs = [(row["query"], row["passage"]) for row in rows]
    else:
        pairs = python_methods()
    return [pair for number, pair in enumerate(pairs) if (number % 10 == 0) == (split != "train")]


def python_methods():
    """Return the names of methods in Python's library, each with the first line of its documentation."""
    names = {}  # by passage, so that an inherited method comes once
    for module in map(importlib.import_module, MODULES.split()):
        for class_name, kind in inspect.getmembers(module, inspect.isclass):
            for name, method in inspect.getmembers(kind, inspect.isroutine):
                if method.__doc__ and not name.startswith("_"):
                    names.setdefault(method.__doc__.strip().partition("\n")[0], f"{class_name} {name}")
    return [(name, passage) for passage, name in names.items()]


def embed(model, texts):
    features = batch_to_device(model.preprocess(list(texts)), model.device)
    return model(features)["sentence_embedding"]


def loss(model, batch):
    """Embed one micro-batch."""
    queries, passages = batch
    passage_ids = torch.tensor([zlib.crc32(passage.encode()) for passage in passages], device=model.device)
    return vbtrain.whole_batch(rank_passages, embed(model, queries), embed(model, passages), passage_ids)


def rank_passages(queries, passages, passage_ids):
    """Score each query against every passage of the whole batch. A copy of its own passage is no negative."""
    copies = (passage_ids[:, None] == passage_ids).fill_diagonal_(False)
    scores = (20 * cos_sim(queries, passages)).masked_fill(copies, -torch.inf)
    targets = torch.arange(len(queries), device=queries.device)
    correct = (scores.argmax(1) == targets).sum()
    return cross_entropy(scores, targets, reduction="sum"), len(queries), {"accuracy": correct}
