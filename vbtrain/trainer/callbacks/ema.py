"""An exponential moving average of the weights, whose memory is the same at any batch."""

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
from vbtrain.trainer.callback import Callback
from vbtrain.trainer.summary import save_model

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

PREFIX = "val_ema_"


class EMA(Callback):
    """It covers trained parameters and floating-point buffers. As in Adam, the zeros it starts from have no weight."""

    def __init__(self, half_life: str) -> None:
        self._half_life = Duration.parse(half_life)
        if self._half_life.unit not in ("samples", "tokens", "epochs") or not self._half_life:
            raise InputError(
                f"A half-life of '{self._half_life}' would change with the batch. Give it like '10k samples' or "
                "'1M tokens'."
            )
        self._averages: dict[str, Tensor] = {}  # this worker's part of each
        self._loaded: dict[str, Tensor] = {}  # whole, until the model is at hand
        self._tensors: dict[str, Tensor] = {}
        self._weight = 0.0  # of all the steps so far

    def on_start(self, trainer: "Trainer") -> None:
        state, info = trainer.engine.state, trainer.engine.progress.data_info
        self._live(trainer)
        if state.optimizers.have_modes:
            raise InputError("A schedule-free optimizer averages the weights itself. Remove `ema`.")
        if self._half_life.unit == "epochs" and not info.size:
            raise InputError("A stream has no epochs. Give the half-life of `ema` in samples or tokens.")
        if self._half_life.unit == "tokens" and not (info.tokens_per_sample or state.progress.config.in_tokens):
            state.strategy.check(replace(state.requirements, token_counts=True), trainer.engine.workers)

    def _half_lives(self, trainer: "Trainer") -> float:
        progress, unit = trainer.engine.progress, self._half_life.unit
        done = progress.tokens if unit == "tokens" else progress.samples
        return done / self._half_life.amount / (progress.data_info.size or 1 if unit == "epochs" else 1)

    def on_step_start(self, trainer: "Trainer", step: Step) -> None:
        self._before = self._half_lives(trainer)

    @torch.no_grad()
    def on_step_end(self, trainer: "Trainer", report: Report) -> None:
        share = 1 - 0.5 ** (self._half_lives(trainer) - self._before)
        if report.get("skipped") or not share:
            return
        self._weight += (1 - self._weight) * share
        live = {name: self._params.local(each) for name, each in self._live(trainer).items()}
        for name, tensor in live.items():
            if name not in self._averages or self._averages[name].shape != tensor.shape:  # unfrozen or resized now
                self._averages[name] = tensor.clone()
        averages = [self._averages[name] for name in live]
        torch._foreach_lerp_(averages, list(live.values()), share / self._weight)

    def _live(self, trainer: "Trainer") -> dict[str, Tensor]:
        """It also takes this worker's part of a state that has been loaded."""
        self._params = params = trainer.engine.state.params
        buffers = {id(buffer) for buffer in params.float_buffers()}
        named = {unwrapped(name): each for name, each in trainer.engine.model.named_buffers() if id(each) in buffers}
        self._tensors = live = params.trained | named
        while self._loaded:
            name, whole = self._loaded.popitem()
            if name in live:
                self._averages[name] = params.cut(live[name], whole).to(live[name].device, copy=True)
        return live

    @contextmanager
    def applied(self, trainer: "Trainer") -> Iterator[None]:
        """Within this block, on all workers, the model has the averaged weights."""
        live = {name: each for name, each in self._live(trainer).items() if name in self._averages}
        averages = trainer.engine.state.strategy.mean([self._averages[name] for name in live])
        with self._params.substituting(list(live.values()), averages):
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
        own = {
            n: self._params.for_saving(each, self._averages[n])
            for n, each in self._tensors.items()
            if n in self._averages
        }
        return {"weight": self._weight, "averages": own | self._loaded}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._weight, self._averages, self._loaded = state["weight"], {}, dict(state["averages"])
