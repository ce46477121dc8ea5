"""The released commits, and the runs whose results no later commit may change."""

from pathlib import Path

from lab import workload
from lab.processes import ROOT

RELEASES = ["23692a1", "48553dd"]
STOP_AFTER = 5  # where the release stops the run that the working tree then resumes

LIBRARY_PROGRAM = Path(__file__).with_name("library.py")


def _workload(*overrides: str) -> list[str]:
    return ["workload.yaml", *overrides]


def _sgd(rule: str) -> list[str]:
    return _workload("optimizer={name: sgd, lr: 0.02, momentum: 0.9, weight_decay: 0.01}", f"lr.rule={rule}")


def _gossip(algorithm: str) -> list[str]:
    """Gossip has no exact mode, but the same workers give the same bits.

    The loss counts samples, because the releases did not weight workers by a count that varies.
    """
    sync = f"sync={{backend: gossip, algorithm: {algorithm}}}"
    return _workload("exact=false", "lr.rule=root", "workers=3", sync, f"loss={workload.__file__}:loss_over_samples")


WORKLOAD = workload.config(12) | {"workers": 2, "threads": 1, "eval": {"every": 4}}
_SMALL_GPT = ["model.args={layers: 1, width: 32}", "data.args.val_fraction=0.001", "lr.warmup=2k tokens", "stop=12"]
_FEW_SAMPLES = ["batch={size: 4, micro: 2}", "stop=6", "lr.warmup=0", "optimizer.lr=0.001"]
_ADAPTIVE = ["batch.adaptive={min: 8, max: 64}", "stop=400 samples", "lr.warmup=50 samples"]
_NOISY = ["stop=12", "lr={rule: adascale, clock: samples}", "optimizer.clip_norm=0.1", "batch={size: 50, micro: 8}"]
_NARROW = ["precision=bf16", "optimizer.state_dtype=bf16", "optimizer.parameter_dtype=bf16", "optimizer.keep_fp32=bias"]

# The arguments of `vbtrain run`; None stands for LIBRARY_PROGRAM.
CASES: dict[str, list[str] | None] = {
    "digits": [str(ROOT / "configs/digits.yaml")],
    "gpt": [str(ROOT / "configs/gpt.yaml"), "exact=true", *_SMALL_GPT],
    "alexnet": [str(ROOT / "configs/digits.yaml"), "model.name=alexnet", *_FEW_SAMPLES],
    **{rule: _sgd(rule) for rule in ("constant", "linear", "root", "linear-momentum")},
    "adascale": _workload("workers=3", "data.loaders=1"),
    "wide": [str(ROOT / "configs/digits.yaml"), "model={name: mlp, args: {hidden: [600, 600]}}", *_NOISY],
    "adam": _workload("lr.rule=adam", "optimizer.no_decay=bias", "optimizer.groups=[{match: 0.weight, lr: 0.003}]"),
    "adaptive": _workload(*_ADAPTIVE),
    **{name: _workload(f"optimizer.name={name}", "lr.rule=root") for name in ("rmsprop", "nadam", "adafactor")},
    "muon": [str(ROOT / "configs/digits.yaml"), "model={name: mlp, freeze: bias}", "optimizer=muon", "stop=12"],
    "frozen": _workload("model.freeze=0.weight", "data.epoch_end=drop", "optimizer.shards=1"),
    "bf16": _workload(*_NARROW),
    "fp16": _workload("precision=fp16"),
    "swarm": _workload("sync.backend=dht"),
    "choco": _gossip("choco"),
    "power": _gossip("power"),
    "library": None,
}
