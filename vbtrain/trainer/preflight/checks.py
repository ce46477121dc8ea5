"""Before the first step, try what would otherwise fail late or in silence: the loss, the validation data, a save."""

import logging
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from vbtrain.checkpoint.slices import TensorSlice
from vbtrain.comm.stats import StepStats, from_fixed
from vbtrain.data.batches import Batches, Collate
from vbtrain.devices.base import Device
from vbtrain.dtypes import low_precision_dtype
from vbtrain.engine.losses import MEAN_FOR_SUM
from vbtrain.engine.state import TrainingState
from vbtrain.errors import InputError, UsageError
from vbtrain.options.engine import EngineOptions
from vbtrain.params.blocks import keeping_buffers
from vbtrain.schedule.order import Positions
from vbtrain.tasks.losses import Loss, is_built_in
from vbtrain.trainer.callback import Callback, overrides
from vbtrain.trainer.callbacks.early_stop import EarlyStop
from vbtrain.trainer.callbacks.ema import EMA, PREFIX
from vbtrain.trainer.evaluator import add_result, counts_tokens, evaluation_cut, validation_metrics
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.metrics import Metrics
from vbtrain.trainer.options import check_metric
from vbtrain.trainer.preflight.trials import trial_pass

log = logging.getLogger(__name__)

_OF_REPLICAS = ("consensus_distance", "neighbour_gap")  # gossip adds these to an evaluation
_WEIGHTED_ACCURACY = (
    "The loss counts weights and not samples, and its metric `accuracy` is divided by that count too. "
    'Give the metric a count of its own, as in {"accuracy": (correct, len(targets))}.'
)


@dataclass
class Rehearsal:
    model: nn.Module
    loss: Loss
    collate: Collate | None
    options: EngineOptions
    device: Device
    without_trace: Callable[[], AbstractContextManager[Any]] = nullcontext
    metrics: Metrics = field(default_factory=lambda: Metrics({}))

    def _batches(self, dataset: Any) -> Batches:
        return Batches(dataset, self.options.seed, False, self.collate)

    def train_on(self, dataset: Any, update: Callable[[], None] = lambda: None) -> None:
        batch = self._batches(dataset)[range(min(2, self.options.micro))]
        trial_pass(self.model, self.loss, batch, self.device, low_precision_dtype(self.options.precision), update)

    def check(
        self, train: Any, val: Any, reserved: Collection[str], best: str | None, callbacks: Sequence[Callback]
    ) -> list[str]:
        """Returns warnings."""
        found = []
        with self._evaluating():
            if train is not None and not is_built_in(self.loss):
                found = self._check_loss(self._batches(train), reserved)
            if val is not None:
                batches, cut = self._batches(val), evaluation_cut(val, self.options.micro)
                ends = {cut[0], cut[-1]}
                stats = self._evaluate_within_memory(batches, ends, reserved)
                names = {*validation_metrics(stats, tokens=True), *_OF_REPLICAS}
                if (more := self._try_metrics(batches, cut[0][:2])) is not None:
                    _check_watched(names | more, best, callbacks)
        return found

    def _try_metrics(self, batches: Batches, span: Positions) -> set[str] | None:
        """The names of their values, if so few samples give any."""
        if not self.metrics:
            return set()
        with self.metrics.watching(self.model, batch := self.device.move(batches[span])) as arguments:
            self.loss(self.model, batch)
        self.metrics.update(arguments)
        with suppress(ValueError, RuntimeError), warnings.catch_warnings(action="ignore"):
            return set(self.metrics.compute())
        return None

    def check_single_sample(self, train: Any, where: str, instead: str = "") -> None:
        """Refuse a forward pass of one sample, if that leaves a BatchNorm with one value for each channel."""

        def refuse(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if inputs and inputs[0].dim() > 1 and inputs[0].numel() == inputs[0].shape[1]:
                raise InputError(
                    f"{where} puts a single sample in a forward pass, which this model's BatchNorm cannot take. "
                    f"Use {instead or 'batches of at least 2 with a `micro` of at least 3'}, or another normalisation."
                )

        with ExitStack() as hooks:
            norms = [module for module in self.model.modules() if isinstance(module, _BatchNorm) and module.training]
            for module in norms:
                hooks.enter_context(module.register_forward_pre_hook(refuse))
            try:
                with self._evaluating():
                    self._evaluate(self._batches(train), [range(1)] if norms else [], ())
            except InputError:
                raise
            except Exception:  # the loss may need gradients or training mode
                return

    def try_loss(self, batch: Any) -> None:
        """Call the loss as an evaluation would. Only a refusal is raised, as the loss may need a real step to run."""
        try:
            with self._evaluating(), keeping_buffers(self.model):
                self.loss(self.model, batch)
        except InputError:
            raise
        except Exception:  # a real error comes again in the first step
            return

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Only the flags are set, so that no module acts on `train()`, and nothing is compiled."""
        modes = {module: module.training for module in self.model.modules()}
        autocast = self.device.autocast(low_precision_dtype(self.options.precision))
        try:
            for module in modes:
                module.training = False
            with self.without_trace(), torch.no_grad(), autocast, torch.compiler.set_stance("force_eager"):
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def _evaluate(self, batches: Batches, spans: Collection[Positions], reserved: Collection[str]) -> StepStats:
        stats = StepStats()
        for span in spans:
            batch = self.device.move(batches[span])
            self.device.seed(self.options.seed)
            add_result(stats, self.loss(self.model, batch), self.device, reserved)
        return stats

    def _evaluate_within_memory(
        self, batches: Batches, spans: Collection[Positions], reserved: Collection[str]
    ) -> StepStats:
        """The first step will find out how large a micro-batch may be."""
        try:
            return self._evaluate(batches, spans, reserved)
        except (RuntimeError, MemoryError) as error:
            if not self.device.is_out_of_memory(error):
                raise
        return self._evaluate(batches, [span[:1] for span in spans], reserved)

    def _check_loss(self, batches: Batches, reserved: Collection[str]) -> list[str]:
        """A sum over two halves is that over the whole. Two means come to about twice the whole's."""
        half = 2 if self.options.micro >= 4 else 1
        try:
            whole = self._evaluate(batches, [range(2 * half)], reserved)
            halves = self._evaluate(batches, [range(half), range(half, 2 * half)], reserved)
        except UsageError:
            raise
        except Exception:  # it may need gradients or training mode; a real error comes again in the first step
            return []
        found = []
        ours, theirs = (from_fixed(each.sums.get("loss", 0)) for each in (whole, halves))
        if theirs and 0.3 < ours / theirs < 0.7 and whole.total_count > 0.75 * halves.total_count:
            found.append(MEAN_FOR_SUM)
        weighted = whole.total_count != 2 * half and not counts_tokens(whole, batches, 2 * half, range(2 * half))
        if weighted and "accuracy" in whole.sums.keys() - whole.counts.keys():
            found.append(_WEIGHTED_ACCURACY)
        return found


def _check_watched(names: set[str], best: str | None, callbacks: Sequence[Callback]) -> None:
    """The user's own callbacks may add any name."""
    if any(overrides(each, "on_eval_end") and not isinstance(each, EMA) for each in callbacks):
        return
    if any(isinstance(each, EMA) for each in callbacks):
        names = names | {PREFIX + name.removeprefix("val_") for name in names}
    watched = [("callbacks", each.metric) for each in callbacks if isinstance(each, EarlyStop)]
    for key, metric in [("checkpoint.best", best), *watched]:
        if metric:
            check_metric(key, metric, names)


def try_saving(state: TrainingState, folder: RunFolder | None) -> None:
    """All workers call this. Everything is encoded, and nothing is copied."""
    values = {name: each.data if isinstance(each, TensorSlice) else each for name, each in state.state_dict().items()}
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    check_savable(tensors)
    if folder and state.group.rank == 0:
        place = folder.checkpoints if folder.checkpoints.is_symlink() or folder.checkpoints.exists() else folder.root
        try:
            tempfile.TemporaryFile(dir=place).close()
            free = shutil.disk_usage(place).free
        except OSError as error:
            raise InputError(
                f"Cannot write to {os.path.realpath(place)}: {error.strerror}. Choose another `output`."
            ) from None
        if free < (needed := sum(tensor.nbytes for tensor in tensors.values()) * state.params.shards):
            log.warning(
                f"A checkpoint needs at least {needed / 1e6:,.1f} MB, and {folder.path} has {free / 1e6:,.1f} MB free."
            )


def check_savable(tensors: dict[str, Tensor]) -> None:
    kinds = {(type(each), each.dtype, each.layout): name for name, each in tensors.items()}
    for (_, dtype, layout), name in kinds.items():
        try:
            if layout != torch.strided or tensors[name].is_quantized:
                raise ValueError
            save({name: torch.empty(1, dtype=dtype)})
        except (ValueError, KeyError):
            raise InputError(
                f"'{name.removeprefix('model/')}' is a {layout} tensor of {dtype}, which a checkpoint cannot hold. "
                "Make it an ordinary tensor, or if it never changes, a buffer with persistent=False."
            ) from None
