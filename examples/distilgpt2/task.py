"""distilgpt2 on the paragraphs of Python's built-in help, which differ in length."""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"


def model(dropout=0.1):
    return AutoModelForCausalLM.from_pretrained(NAME, resid_pdrop=dropout, embd_pdrop=dropout, attn_pdrop=dropout)


def data(split, longest=48, held_out=32):
    paragraphs = sorted({" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")})
    prose = [text for text in paragraphs if text[:1].isupper() and text.endswith(".")]
    chosen = prose[::20][:held_out]
    texts = chosen if split == "val" else [text for text in prose if text not in chosen]
    return AutoTokenizer.from_pretrained(NAME)(texts, truncation=True, max_length=longest)["input_ids"]


def collate(sequences):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), batch_first=True, padding_value=-100)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": ids}


def loss(model, batch):
    logits, targets = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits, batch["labels"][:, 1:]
    total = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten(), reduction="sum")
    return total, (targets >= 0).sum()
