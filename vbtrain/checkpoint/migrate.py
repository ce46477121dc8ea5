"""Opens the LoRA checkpoints of version 0.1.0, whose default targets were other layers than today's."""

from typing import Any

from vbtrain.checkpoint.manifest import Manifest
from vbtrain.names import under

_ADAPTER = ".lora_A.default.weight"


def with_saved_lora_targets(config: dict[str, Any], checkpoint: Manifest) -> dict[str, Any]:
    """Return a checkpoint's config, changed so that it builds the adapters that the checkpoint holds."""
    model = config["model"]
    lora = model.get("lora")
    if lora is None or "experts" in lora:
        return config
    lora = lora | {"experts": False}
    if model["name"] == "causal-lm":  # it also had adapters on layers that get no gradient
        names = under("model/", checkpoint.content["tensors"])
        lora["targets"] = sorted(name.removesuffix(_ADAPTER) for name in names if name.endswith(_ADAPTER))
    return config | {"model": model | {"lora": lora}}
