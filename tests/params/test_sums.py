"""The integers of exact mode: by formula, in batches, and in the Triton kernel under its interpreter."""

import math
import os
import random
import subprocess
import sys

import pytest
import torch

from lab.bench.operations import count_operations
from lab.processes import ROOT
from tests.support.oracle import adamw, dataset, train
from vbtrain import Engine
from vbtrain.params.gradients import ExactGradBuffer, kernel_sums
from vbtrain.params.layout import Layout

SHAPES = [(3,), (70, 1000), (0,), (4, 3, 5, 5), (64,), (), (129, 9)]


def check_sums(kernel):
    like = {str(index): torch.empty(shape) for index, shape in enumerate(SHAPES)}
    like["3"] = like["3"].contiguous(memory_format=torch.channels_last)
    layout, rng = Layout(like, set(), {}, 2), random.Random(0)
    flat = torch.zeros(layout.size, dtype=torch.int64)
    sums = (kernel_sums(flat, torch.float32) if kernel else ExactGradBuffer)(layout, flat, torch.float32)
    for step in range(5):
        sums.exponents = [rng.randint(-110, 100) for _ in SHAPES]
        sums.begin(3)
        terms = [[] for _ in SHAPES]
        for size in (1, 3, 6):
            chosen = {i: torch.randn_like(like[str(i)]) * 2.0 ** sums.exponents[i] for i in rng.sample(range(7), size)}
            sums.add(chosen)
            for index, term in chosen.items():
                terms[index].append(term.double())
        sums.complete(range(7))
        for slot, own, exponent, peak in zip(layout.slots, terms, sums.exponents, peaks(sums), strict=True):
            assert (slot.view(flat) == sum((each * 2.0 ** (51 - exponent)).long() for each in own)).all()
            if own and slot.span:
                assert peak == math.frexp(max(each.abs().max() for each in own))[1]
        spoilt = torch.tensor([1, [math.nan, -math.inf][step % 2], 2])
        sums.add({0: spoilt} | ({4: torch.ones(64)} if step > 1 else {}))
        assert not sums.finite(peaks(sums))


def peaks(sums):
    slots, values = sums.extreme_values()
    return sums.peaks_of(zip(slots, values.tolist(), strict=True))


def trained(**options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 40), torch.nn.BatchNorm1d(40), torch.nn.Linear(40, 3))
    with Engine(model, adamw(model), [12, 7, 20], micro=6, exact=True, **options) as engine:
        return [report.fingerprint for report in train(engine, model, dataset(torch.float32))]


def check_kernel():
    check_sums(kernel=True)
    assert trained(triton=True) == trained()


def test_sums_and_peaks_follow_the_formula():
    check_sums(kernel=False)


@pytest.mark.slow
def test_the_kernel_gives_the_same_bits_in_tritons_interpreter(caplog):
    pytest.importorskip("triton")
    program = [sys.executable, "-c", "from tests.params.test_sums import check_kernel; check_kernel()"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": f"{ROOT}:{ROOT / 'scripts'}"}
    done = subprocess.run(program, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "needs Triton" not in done.stderr, done.stderr
    assert trained(triton=True) == trained() and "needs Triton" in caplog.text


def test_a_step_dispatches_few_operations():
    assert count_operations("vbtrain").total() <= 300 and count_operations("exact").total() <= 600


def test_the_kernel_compiles_for_an_h100():
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from vbtrain.params.kernel import _add

    types = ["*fp32", "*i64", "*i32", "*i32", "*fp64", "i32", "i32", "constexpr", "constexpr"]
    source = triton.compiler.ASTSource(_add, dict(zip(_add.arg_names, types, strict=True)), {"ROWS": 16, "WIDTH": 64})
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
