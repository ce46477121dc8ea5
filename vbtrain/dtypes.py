"""The usual spellings of the three floating-point types. Nothing here imports torch."""

from vbtrain.errors import InputError

TORCH_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_SPELLINGS = {
    "fp32": ("fp32", "float32", "float", "f32", "32", "32-true", "single", "full"),
    "bf16": ("bf16", "bfloat16", "bf16-mixed"),
    "fp16": ("fp16", "float16", "half", "f16", "16", "16-mixed"),
}


def dtype_name(spelling: object) -> str:
    text = str(spelling).strip().lower().removeprefix("torch.")
    for name, spellings in _SPELLINGS.items():
        if text in spellings:
            return name
    raise InputError(f"'{spelling}' is not a floating-point type. Use fp32, bf16 or fp16.")
