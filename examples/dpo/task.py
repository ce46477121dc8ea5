"""Direct preference optimisation. The reference model is the same model with its LoRA adapter turned off."""

import json
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

BETA = 0.1


def data(split, tokenizer, path=None):
    """Return pairs of chats from a JSON Lines file with `prompt`, `chosen` and `rejected`. A tenth is held out."""
    if path:
        rows = [json.loads(line) for line in Path(path).read_text("utf-8-sig").splitlines() if line.strip()]
    else:
        rows = [sum_question(a, b) for a in range(2, 10) for b in range(11, 19)]
    rows = [row for number, row in enumerate(rows) if (number % 10 == 0) == (split != "train")]
    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    return [[tokenise(tokenizer, row["prompt"], row[answer]) for answer in ("chosen", "rejected")] for row in rows]


def sum_question(a, b):
    return {"prompt": f"What is {a} + {b}?", "chosen": f"{a + b}.", "rejected": f"The sum of {a} and {b} is {a + b}."}


def tokenise(tokenizer, prompt, answer):
    """Return a chat's tokens, and its labels, which are -100 in the prompt."""
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    prompt_length = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
    tokens = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
    return tokens, tokens.masked_fill(torch.arange(len(tokens)) < prompt_length, -100)


def collate(pairs):
    """Pad on the right, so that no attention mask is needed. Each chosen chat is followed by the rejected one."""
    tokens, labels = zip(*(chat for pair in pairs for chat in pair), strict=True)
    return pad_sequence(tokens, batch_first=True), pad_sequence(labels, batch_first=True, padding_value=-100)


def answer_log_probs(model, tokens, labels):
    """Return the log probabilities of the answers, with a row for each pair."""
    logits = model(input_ids=tokens).logits[:, :-1]
    token_losses = cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="none")
    return -token_losses.view(len(tokens) // 2, 2, -1).sum(2)


def loss(model, batch):
    model.eval()  # dropout would add noise to the difference between the two passes
    with torch.no_grad(), model.disable_adapter():
        reference = answer_log_probs(model, *batch)
    rewards = BETA * (answer_log_probs(model, *batch) - reference)
    margins = rewards[:, 0] - rewards[:, 1]
    return -logsigmoid(margins).sum(), len(margins), {"accuracy": (margins > 0).sum(), "margin": margins.sum()}
