"""Parse the usual spellings of the three floating-point types."""

from typing import TYPE_CHECKING

from vbtrain.errors import InputError

if TYPE_CHECKING:
    import torch

_SPELLINGS = {
    "fp32": ("fp32", "float32", "float", "f32", "32", "32-true", "single", "full"),
    "bf16": ("bf16", "bfloat16", "bf16-mixed"),
    "fp16": ("fp16", "float16", "half", "f16", "16", "16-mixed"),
}


def dtype_name(spelling: object) -> str:
    """Return `fp32`, `bf16` or `fp16` for any spelling of that type, or for its torch dtype."""
    text = str(spelling).strip().lower().removeprefix("torch.")
    for name, spellings in _SPELLINGS.items():
        if text in spellings:
            return name
    raise InputError(f"'{spelling}' is not a floating-point type. Use fp32, bf16 or fp16.")


def low_precision_dtype(spelling: object) -> "torch.dtype | None":
    """Return the torch dtype of a 16-bit type, or None for float32, which needs no cast."""
    import torch  # imported here, since configs are read without it

    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(dtype_name(spelling))
