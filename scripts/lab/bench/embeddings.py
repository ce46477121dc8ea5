"""`whole_batch` against sentence-transformers' cached loss: pairs a second, and memory as the batch grows."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from lab.bench.common import spread
from lab.embeddings import in_batch_negatives, pairs, sentence_transformer
from lab.processes import on_ranks
from vbtrain import Engine
from vbtrain.devices.malloc import keep_freed_memory

ROUNDS = int(os.environ.get("ROUNDS", 7))
BATCHES = (64, 256, 1024)
MICRO = 32  # pairs
LENGTH = 32
MODEL = {"width": 128, "layers": 2, "dropout": 0.1}


def _our_step(batch: int) -> Callable[[], None]:
    model = sentence_transformer(**MODEL)
    engine = Engine(model, torch.optim.AdamW(model.parameters()), batch, micro=MICRO)
    steps = engine.steps(pairs(batch, LENGTH))

    def take() -> None:
        for micro_batch in next(steps):
            engine.backward(in_batch_negatives(model, micro_batch))
        engine.update()

    return take


def _their_step(batch: int, mini_batch: int) -> Callable[[], None]:
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    model = sentence_transformer(**MODEL)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loss = CachedMultipleNegativesRankingLoss(model, mini_batch_size=mini_batch)
    data = pairs(batch, LENGTH)

    def take() -> None:
        loss([{"input_ids": tokens} for tokens in data.tensors], None).backward()
        optimizer.step()
        optimizer.zero_grad()

    return take


def _peak_bytes(step: Callable[[], None]) -> int:
    """Return the most memory that the step's tensors hold at once, beyond what they held before it."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(changes, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def _measure(_: Any, batch: int) -> tuple[list[list[float]], list[int]]:
    """Their mini-batch counts sequences and ours pairs, so twice `MICRO` holds as many activations."""
    keep_freed_memory()  # as the command line does; here both sides gain from it
    steps = [_our_step(batch), _their_step(batch, MICRO), _their_step(batch, 2 * MICRO)]
    rates: list[list[float]] = [[] for _ in steps]
    for number in range(2 + ROUNDS):
        for step, found in zip(steps, rates, strict=True):
            started = time.process_time()
            step()
            if number >= 2:
                found.append(batch / (time.process_time() - started))
    return rates, list(map(_peak_bytes, steps))


def against_cached_loss(_: Path) -> Iterator[tuple]:
    names = ("vbtrain", f"cached loss, {MICRO} sequences", f"cached loss, {2 * MICRO} sequences")
    yield "batch", "", "pairs a second", "vbtrain / this", "peak MB"
    for batch in BATCHES:
        rates, peaks = on_ranks(_measure, 1, batch, timeout=900)[0]
        for name, found, peak in zip(names, rates, peaks, strict=True):
            ratio = statistics.median(ours / theirs for ours, theirs in zip(rates[0], found, strict=True))
            yield batch, name, spread(found), f"{ratio:.2f}", f"{peak / 1e6:.0f}"
