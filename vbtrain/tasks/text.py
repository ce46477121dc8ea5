"""Build the data set `text` from bytes of text, or from token ids in a memory-mapped file."""

import sysconfig
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.utils.data import Dataset

from vbtrain.buckets.cache import fetch_file
from vbtrain.errors import InputError

_SCAN_LIMIT = 1 << 28  # bytes of token ids that may be read to find the vocabulary
# llm.c's token files begin with 256 int32: a magic number, a version and the count.
_LLM_C_HEADER = 1024  # bytes
_LLM_C_TYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}  # by magic number and version


class Windows(Dataset[tuple[Tensor, Tensor]]):
    """This data set cuts tokens into consecutive windows. The target at each position is the next token."""

    def __init__(self, tokens: NDArray[Any], context: int, vocabulary: int) -> None:
        self._tokens = tokens
        self.tokens_per_sample = context
        self.classes = vocabulary

    def __len__(self) -> int:
        return max(0, len(self._tokens) - 1) // self.tokens_per_sample

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self.get_batch(np.array([index]), None)
        return inputs[0], targets[0]

    def get_batch(self, indices: NDArray[np.int64], seeds: object) -> list[Tensor]:
        context = self.tokens_per_sample
        rows = np.asarray(self._tokens[indices[:, None] * context + np.arange(context + 1)], np.int64)
        if rows.max() >= self.classes or rows.min() < 0:
            raise InputError(f"The data has token ids outside 0 to {self.classes - 1}. Check `vocab` and `dtype`.")
        return [torch.from_numpy(rows[:, :-1].copy()), torch.from_numpy(rows[:, 1:].copy())]


def text(
    split: str,
    path: str | None = None,
    context: PositiveInt = 128,
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None,
    vocab: PositiveInt | None = None,
    val_path: str | None = None,
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.02,
) -> Windows | None:
    """Return a split of the tokens, or None if the validation split is too short for a sample.

    Without a `path`, the text is the source of Python's standard library.
    """
    tokens = _open(fetch_file(path), dtype) if path else _standard_library()
    if vocab is None:
        if tokens.itemsize > 1 and tokens.nbytes > _SCAN_LIMIT:
            raise InputError(f"{path} is too large to search for its highest token id. Give `vocab`.")
        vocab = 256 if tokens.itemsize == 1 else int(tokens.max()) + 1
    train_tokens = len(tokens) - (0 if val_path else int(len(tokens) * val_fraction))
    if split == "val":
        val_tokens = _open(fetch_file(val_path), dtype) if val_path else tokens[train_tokens:]
        return Windows(val_tokens, context, vocab) or None
    if train_tokens <= context:
        raise InputError(
            f"{path} has {train_tokens} tokens to train on; one sample needs {context + 1}. Lower `context`."
        )
    return Windows(tokens[:train_tokens], context, vocab)


def _open(path: Path, dtype: str | None) -> NDArray[Any]:
    """Memory-map a file as one row of token ids."""
    try:
        if (tokens := _open_llm_c(path, dtype)) is not None:
            return tokens
        if path.suffix == ".bin" and dtype is None:
            raise InputError(f"{path} does not say how wide its token ids are. Give `dtype`, such as uint16.")
        tokens = np.load(path, mmap_mode="r") if path.suffix == ".npy" else np.memmap(path, dtype or "uint8", "r")
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as text or token ids: {error}.") from None
    if tokens.dtype.kind not in "iu" or tokens.ndim != 1:
        raise InputError(f"{path} holds {tokens.dtype} of shape {tokens.shape}. Save one row of whole numbers.")
    return tokens


def _open_llm_c(path: Path, dtype: str | None) -> NDArray[Any] | None:
    """Memory-map a token file in llm.c's format. Return None if the file has no such header."""
    magic, version, count = [*np.fromfile(path, "<i4", 3).tolist(), 0, 0, 0][:3]
    if magic not in {known for known, _ in _LLM_C_TYPES}:
        return None
    stated = _LLM_C_TYPES.get((magic, version))
    if not stated:
        raise InputError(f"{path} has llm.c's header, of the unknown version {version}. Save its token ids as .npy.")
    if dtype not in (None, stated):
        raise InputError(f"{path} has llm.c's header, which says that its token ids are {stated}. Remove `dtype`.")
    size = path.stat().st_size
    expected = _LLM_C_HEADER + count * np.dtype(stated).itemsize
    if size != expected:
        raise InputError(f"{path} has {size:,} bytes, and its header promises {expected:,}. Make or fetch it again.")
    return np.memmap(path, stated, "r", offset=_LLM_C_HEADER)


def _standard_library() -> NDArray[np.uint8]:
    files = sorted(Path(sysconfig.get_paths()["stdlib"]).glob("*.py"))
    return np.frombuffer(b"\n".join(file.read_bytes() for file in files), np.uint8)
