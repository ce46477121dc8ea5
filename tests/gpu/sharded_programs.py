"""Programs for test_sharding.py, on two NCCL ranks. Usage: sharded_programs.py"""

import json
import warnings
from collections import Counter

import torch
from torch.testing import assert_close

from tests.params.test_fsdp_gather import DEPTH, Deep, data, in_16_bits, sgd, short_of_memory
from tests.support import oracle
from vbtrain import Callback, Engine, Trainer
from vbtrain.comm.group import find_group


class Recording:
    """Passes calls on to NCCL, and counts them. A gather or a scatter must work within one buffer."""

    def __init__(self, backend):
        self.backend, self.calls = backend, Counter()

    def __getattr__(self, name):
        def call(*arguments):
            self.calls[name] += 1
            if name.endswith("_base"):
                assert len({each.untyped_storage().data_ptr() for each in arguments}) == 1
            return getattr(self.backend, name)(*arguments)

        return call


def waits_in_a_step(exact):
    waits, model = [], Deep()

    class CountWaits(Callback):
        def on_step_start(self, trainer, step):
            waits.append(sum("synchronizing" in str(each.message) for each in caught))
            recording.calls.clear()

        def on_step_end(self, trainer, report):
            self.calls = dict(recording.calls)

    options = {"micro": 4, "rule": "constant", "clip_norm": 1, "exact": exact, "precision": "bf16"}
    with (
        Engine(model, sgd(model), [16] * 7, model_shards=2, device="cuda", **options) as engine,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        comm = engine.state.weights.reducer.shard_comm
        comm._backend = recording = Recording(comm._backend)
        torch.cuda.set_sync_debug_mode("warn")
        Trainer(engine, "cross-entropy", data(), shuffle=False, callbacks=[counter := CountWaits()]).fit()
        torch.cuda.set_sync_debug_mode(0)
    assert counter.calls["_allgather_base"] == 2 * (2 * DEPTH + 1) and "allgather" not in counter.calls
    assert counter.calls["_reduce_scatter_base"] == 2 * (DEPTH + 1) and "reduce_scatter" not in counter.calls
    return waits[-1] - waits[-2]


def main():
    group = find_group()
    weights, _ = short_of_memory(group, "cuda")
    if group.rank == 0:
        model = Deep()
        assert_close(weights.cpu(), oracle.plain(model, sgd(model), data(), [16] * 8, clip=0.1))
    found = {"waits": waits_in_a_step(False), "exact waits": waits_in_a_step(True)}
    found["attempts"], found["fingerprint"] = in_16_bits(find_group(), "bf16", "cuda")
    if group.rank == 0:
        print(f"\nFound: {json.dumps(found)}")


if __name__ == "__main__":
    main()
