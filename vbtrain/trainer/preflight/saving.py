"""Checks that a checkpoint can be written, so that a run does not learn otherwise at its first save."""

import logging
import os
import shutil
import tempfile

import torch
from safetensors.torch import save
from torch import Tensor

from vbtrain.checkpoint.slices import TensorSlice
from vbtrain.engine.state import TrainingState
from vbtrain.errors import InputError
from vbtrain.trainer.folder import RunFolder

log = logging.getLogger(__name__)


def check_state_can_be_saved(state: TrainingState, folder: RunFolder | None) -> None:
    """Encode the state without copying its tensors, and check that `folder` has room. All workers call this."""
    values = {name: each.data if isinstance(each, TensorSlice) else each for name, each in state.state_dict().items()}
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    check_tensors_can_be_saved(tensors)
    if folder and state.group.rank == 0:
        _check_disk(folder, sum(tensor.nbytes for tensor in tensors.values()) * state.weights.reducer.shards)


def check_tensors_can_be_saved(tensors: dict[str, Tensor]) -> None:
    """Refuse a tensor whose type or layout safetensors cannot hold."""
    kinds = {(type(each), each.dtype, each.layout): name for name, each in tensors.items()}
    for (_, dtype, layout), name in kinds.items():
        try:
            if layout != torch.strided or tensors[name].is_quantized:
                raise ValueError
            save({name: torch.empty(1, dtype=torch.float64 if dtype == torch.complex128 else dtype)})
        except (ValueError, KeyError):
            raise InputError(
                f"'{name.removeprefix('model/')}' is a {layout} tensor of {dtype}, which a checkpoint cannot hold. "
                "Make it an ordinary tensor, or if it never changes, a buffer with persistent=False."
            ) from None


def _check_disk(folder: RunFolder, needed: int) -> None:
    directory = folder.checkpoints if os.path.lexists(folder.checkpoints) else folder.root
    try:
        tempfile.TemporaryFile(dir=directory).close()
        free = shutil.disk_usage(directory).free
    except OSError as error:
        raise InputError(
            f"Cannot write to {os.path.realpath(directory)}: {error.strerror}. Choose another `output`."
        ) from None
    if free < needed:
        log.warning(
            f"A checkpoint needs at least {needed / 1e6:,.1f} MB, and {folder.path} has {free / 1e6:,.1f} MB free."
        )
