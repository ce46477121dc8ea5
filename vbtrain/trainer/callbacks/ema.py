"""Keep an exponential moving average of the weights, with a half-life that does not depend on the batch size."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vbtrain.duration import Duration
from vbtrain.engine.step import Report, Step
from vbtrain.errors import InputError
from vbtrain.names import unwrapped
from vbtrain.params.dtensor import for_saving, local_shard, shard_like
from vbtrain.trainer.callback import Callback
from vbtrain.trainer.summary import save_model

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

PREFIX = "val_ema_"


class EMA(Callback):
    """This callback keeps a moving average of the trained parameters and the floating-point buffers.

    A step's share in the average halves after every `half_life`, which is a duration in samples, tokens or epochs. The
    average is bias-corrected as in Adam, so its initial value has no weight.
    """

    def __init__(self, half_life: str) -> None:
        self._half_life = Duration.parse(half_life)
        if self._half_life.unit not in ("samples", "tokens", "epochs") or not self._half_life:
            raise InputError(
                f"A half-life of '{self._half_life}' would change with the batch. Give it like '10k samples' or "
                "'1M tokens'."
            )
        self._averages: dict[str, Tensor] = {}  # this worker's shard of each average
        self._loaded: dict[str, Tensor] = {}  # unsharded averages from a checkpoint, until the model is known
        self._tensors: dict[str, Tensor] = {}
        self._weight = 0.0  # the total weight of all steps so far, for the bias correction

    def on_start(self, trainer: "Trainer") -> None:
        state = trainer.engine.state
        info = trainer.engine.progress.data_info
        self._refresh_tensors(trainer)
        if state.optimizers.have_modes:
            raise InputError("A schedule-free optimizer averages the weights itself. Remove `ema`.")
        if self._half_life.unit == "epochs" and not info.size:
            raise InputError("A stream has no epochs. Give the half-life of `ema` in samples or tokens.")
        if self._half_life.unit == "tokens" and not (info.tokens_per_sample or state.progress.config.in_tokens):
            state.strategy.check(replace(state.requirements, token_counts=True), trainer.engine.workers)

    def _half_lives(self, trainer: "Trainer") -> float:
        """Return the run's progress, counted in half-lives."""
        progress = trainer.engine.progress
        unit = self._half_life.unit
        done = progress.tokens if unit == "tokens" else progress.samples
        per_unit = (progress.data_info.size or 1) if unit == "epochs" else 1
        return done / self._half_life.amount / per_unit

    def on_step_start(self, trainer: "Trainer", step: Step) -> None:
        self._half_lives_before = self._half_lives(trainer)

    @torch.no_grad()
    def on_step_end(self, trainer: "Trainer", report: Report) -> None:
        step_weight = 1 - 0.5 ** (self._half_lives(trainer) - self._half_lives_before)
        if report.get("skipped") or not step_weight:
            return
        self._weight += (1 - self._weight) * step_weight
        shards = {name: local_shard(tensor) for name, tensor in self._refresh_tensors(trainer).items()}
        for name, tensor in shards.items():
            if name not in self._averages or self._averages[name].shape != tensor.shape:  # new, unfrozen or resized
                self._averages[name] = tensor.clone()
        averages = [self._averages[name] for name in shards]
        torch._foreach_lerp_(averages, list(shards.values()), step_weight / self._weight)

    def _refresh_tensors(self, trainer: "Trainer") -> dict[str, Tensor]:
        """Return the model's tensors to average, by name, and take this worker's shard of any loaded averages."""
        weights = trainer.engine.state.weights
        buffer_ids = {id(buffer) for buffer in weights.buffers.floats()}
        named_buffers = trainer.engine.model.named_buffers()
        buffers = {unwrapped(name): buffer for name, buffer in named_buffers if id(buffer) in buffer_ids}
        self._tensors = tensors = weights.trained | buffers
        while self._loaded:
            name, unsharded = self._loaded.popitem()
            if name in tensors:
                self._averages[name] = shard_like(tensors[name], unsharded).to(tensors[name].device, copy=True)
        return tensors

    @contextmanager
    def applied(self, trainer: "Trainer") -> Iterator[None]:
        """Give the model the averaged weights within the block. All workers must enter it."""
        tensors = {name: tensor for name, tensor in self._refresh_tensors(trainer).items() if name in self._averages}
        averages = trainer.engine.state.strategy.mean([self._averages[name] for name in tensors])
        with trainer.engine.state.weights.substituting(list(tensors.values()), averages):
            yield

    def on_eval_end(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        with self.applied(trainer):
            averaged = trainer.evaluate()
        metrics.update({PREFIX + name.removeprefix("val_"): value for name, value in averaged.items()})

    def on_end(self, trainer: "Trainer") -> None:
        with self.applied(trainer):
            if trainer.output:
                save_model(trainer.engine, trainer.output / "ema.safetensors")

    def state_dict(self) -> dict[str, Any]:
        averages = {
            name: for_saving(tensor, self._averages[name])
            for name, tensor in self._tensors.items()
            if name in self._averages
        }
        return {"weight": self._weight, "averages": averages | self._loaded}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._weight = state["weight"]
        self._loaded = dict(state["averages"])
        self._averages = {}
