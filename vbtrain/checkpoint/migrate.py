"""Convert what earlier versions wrote into the current form. Nothing here imports torch.

Version 0.1.0 wrote checkpoints of format 1 and 2. Format 1 has every optimizer's state by parameter, as sharded ones
still write it, so that needs no conversion.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from vbtrain.checkpoint.manifest import TRACE_TENSOR, Manifest
from vbtrain.names import under, unwrapped
from vbtrain.schedule.curriculum import Curriculum
from vbtrain.schedule.history import BatchHistory
from vbtrain.schedule.mixture import BLOCK, MixtureHistory, Slot
from vbtrain.schedule.progress import Progress
from vbtrain.schedule.trace import Trace
from vbtrain.variables import escape, map_texts

_CONTENT = "the data's content"
_ADAPTER = ".lora_A.default.weight"


def migrate_state(values: dict[str, Any], per_replica: bool = False) -> dict[str, Any]:
    """Return the JSON values of a checkpoint's state, with defaults for the keys that format 1 did not have."""
    defaults: dict[str, Any] = {
        "callbacks": {},
        "resized": [],
        "requires_grad": {},
        "unfrozen": [],
        "added_groups": [],
        "initial_groups": [],
        "steering": {"live": {}, "log": []},
        "chain": "",
        "slots": [],
        "modes": {},
        "base": {},
        "whole_batch": False,
    }
    settings = dict(values.get("identity", {}))
    if "schedule" in settings:  # a user's schedule was known by its whole path
        settings["schedule"] = os.path.basename(settings["schedule"])
    settings.setdefault("batch_norm", "micro")
    digests, _, shares = settings.get(_CONTENT, "").partition(" in shares of ")
    if shares:
        settings[_CONTENT] = digests
    micro = settings.get("micro", 32)  # `auto` did not exist, and must not change the run's cut
    defaults["micro_choice"] = {"size": micro, "evaluation": micro, "reason": "earlier version"}
    progress_defaults = {
        "tokens_known": not per_replica,
        "guessed": 0,
        "schedules": [],
        "last_rate": None,
        "stream_passes": 0,
        "last_stream_item": 0,
        "curriculum": _curriculum(digests, shares).state_dict(),
        "source": [settings.get("batch"), 0],
    }
    scheduler = values["scheduler"]
    converted = {
        "identity": settings,
        "course": progress_defaults | values["course"],
        "history": {unwrapped(name): past for name, past in values["history"].items()},
        "scheduler": [scheduler] if isinstance(scheduler, dict) else scheduler,
    }
    return defaults | values | converted


def _curriculum(digests: str, shares: str) -> Curriculum:
    """Return the curriculum of version 0.1.0, which drew each position as if the present shares had always held."""
    curriculum = Curriculum()
    if digests:
        slots = tuple(
            Slot(None, digest, was_alone=not shares) for digest in (digests.split("+") if shares else [digests])
        )
        curriculum.mixture = MixtureHistory(slots, ((0, tuple(json.loads(shares)) if shares else (BLOCK,)),))
    return curriculum


def exponents_by_slot(state: Mapping[str, Any], slots: Sequence[str]) -> dict[str, int] | None:
    """Return the saved scales of exact sums by their slots' names, or None if the state has none that can be used.

    Format 1 has no names. Its scales belong to today's `slots` in their order, if they are as many.
    """
    names = state["slots"] or slots
    return dict(zip(names, state["exponents"], strict=True)) if len(names) == len(state["exponents"]) else None


def recover_batch_history(
    progress: Progress, checkpoint: Manifest, log_rows: Iterable[dict[str, Any]], gather: Callable[[Any], list[Any]]
) -> None:
    """Rebuild the batch history and the last learning rate, which a checkpoint of format 1 lacks.

    They come from the rows of the run's log or, if the sizes there do not add up, from the checkpoint's trace. All
    workers call this, and take the first one's result from `gather`.
    """
    rows = [row for row in log_rows if row["kind"] == "train" and row["step"] <= progress.step]
    is_restored = progress.restore_history([row["batch_size"] for row in rows])
    if not is_restored and TRACE_TENSOR in checkpoint.content["tensors"]:
        batch = checkpoint.run["config"]["batch"]
        end = "hold" if "size" in batch else batch["trace_end"] or "stop"
        progress.restore_history(Trace(checkpoint.trace_sizes(), end).first(progress.step))
    runs, progress.last_rate = gather([progress.history.runs().tolist(), rows[-1]["lr"] if rows else None])[0]
    progress.history = BatchHistory(runs, progress.step)


def stored_tensor_names(checkpoint: Manifest) -> dict[str, str]:
    """Map each tensor's name to its name in the files, where format 1 kept the names of wrapper modules."""
    return {unwrapped(name): name for name in checkpoint.content["tensors"]}


def is_record_of_first_version(record: Mapping[str, Any]) -> bool:
    """Return whether version 0.1.0 wrote this record of a launch: a manifest's `run`, or history.json."""
    return "folder" not in record


def with_variables_escaped(config: Any) -> Any:
    """Return a config of version 0.1.0, in which `${NAME}` was plain text, in today's notation."""
    return map_texts(config, lambda text, _: escape(text))


def features_with_changed_numerics(config: Mapping[str, Any]) -> str:
    """Return the features of an exact run's config that may compute other bits than in version 0.1.0, in words."""
    if not config.get("exact"):
        return ""
    features = {
        "`compile`": config.get("compile"),
        "`causal-lm`": config["model"]["name"] == "causal-lm",
        f"`{config['data']['name']}`": config["data"]["name"] in ("chat", "documents", "image-folder"),
        "a data set that has its own random generators or is a stream": ":" in config["data"]["name"],
        "a changing buffer that had no rule": ":" in config["model"]["name"],
    }
    return " and ".join(name for name, used in features.items() if used)


def with_saved_lora_targets(config: dict[str, Any], checkpoint: Manifest) -> dict[str, Any]:
    """Return a checkpoint's config, changed so that it builds the adapters that the checkpoint holds."""
    model = config["model"]
    lora = model.get("lora")
    if lora is None or "experts" in lora:
        return config
    lora = lora | {"experts": False, "template_tokens": False}
    names = under("model/", checkpoint.content["tensors"])
    adapted = sorted(name.removesuffix(_ADAPTER) for name in names if name.endswith(_ADAPTER))
    # It also had adapters on layers that get no gradient, and on the head of a model within a container.
    if model["name"] == "causal-lm" or any(name.endswith((".lm_head", ".embed_out")) for name in adapted):
        lora["targets"] = adapted
    return config | {"model": model | {"lora": lora}}
