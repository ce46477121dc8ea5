"""The page on the config's keys, from its JSON schema."""

import json
from collections.abc import Iterator
from typing import Any

from lab.reference.markdown import bullets, entry, join_page, paragraph
from vbtrain.config.schema import Config

_INTRODUCTION = """This page lists every key of a config. [Writing a config](../config.md) explains overrides,
durations, intervals and patterns, and lists the `args` of the built-in models and data."""

# The pages that explain each section, by the section's class.
_PAGES = {
    "Config": "[exact mode](../exact.md), [GPUs](../gpu.md), [XLA](../xla.md) and [faults](../checkpoints.md#faults)",
    "Model": "[built-in models](../config.md#built-in-models), [what differs from a plain loop](../pytorch.md) and "
    "[sharding](../sharding.md)",
    "Lora": "[LoRA](../language-models.md#lora)",
    "Data": "[built-in data](../config.md#built-in-data), [documents and chats](../language-data.md#keys) and "
    "[choosing what a run trains on](../data.md)",
    "Batch": "[traces](../traces.md) and [the size of micro-batches](../micro-batches.md)",
    "AdaptiveBatch": "[choosing a schedule](../schedules.md#let-the-run-choose)",
    "Optimizer": "[optimizers](../pytorch.md#optimizers) and [sharding and precision](../sharding.md)",
    "Rate": "[rules and schedules](../rules.md)",
    "AllReduceSync": "[overlap](../sharding.md#overlap)",
    "DilocoOptions": "[DiLoCo](../diloco.md)",
    "GossipSync": "[gossip](../gossip.md)",
    "SwarmSync": "[swarms](../swarm.md)",
    "CheckpointOptions": "[checkpoints](../checkpoints.md)",
    "Log": "[trackers](../callbacks.md#trackers)",
    "CallbackChoice": "[callbacks](../callbacks.md#callbacks)",
}


def page() -> str:
    schema = Config.model_json_schema()
    sections = schema["$defs"] | {"Config": schema}
    return join_page(["# Config keys", paragraph(_INTRODUCTION), *_describe("Config", "", sections, described=set())])


def _describe(name: str, path: str, sections: dict[str, Any], described: set[str]) -> Iterator[str]:
    """Yield the blocks of text for the section of class `name` at the dotted `path`, and for those within it."""
    described.add(name)
    section = sections[name]
    keys = section["properties"]
    backend = f" with `backend: {keys['backend']['const']}`" if "backend" in keys else ""
    yield f"{'#' * (2 + path.count('.'))} {path or 'The top level'}{backend}"
    yield paragraph(section["description"] + (f" See {_PAGES[name]}." if name in _PAGES else ""))

    inner = {key: _sections_in(value, sections) for key, value in keys.items()}
    required = section.get("required", ())
    items = []
    for key in sorted(keys, key=lambda key: (key not in required, key != "name", key)):
        value = keys[key]
        dotted = f"{path}.{key}".lstrip(".")
        if inner[key]:
            if inner[key][0] in described:
                items.append(entry(dotted, [], "This section has the same keys as above."))
        elif key != "backend":
            items.append(entry(dotted, _notes(value, key in required), value["description"]))
    yield bullets(items)
    for key, names in inner.items():
        for inner_name in names:
            if inner_name not in described:
                yield from _describe(inner_name, f"{path}.{key}".lstrip("."), sections, described)


def _alternatives(value: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the schemas of which a value must match one, other than null."""
    return [each for each in value.get("anyOf", value.get("oneOf", [value])) if each.get("type") != "null"]


def _sections_in(value: dict[str, Any], sections: dict[str, Any]) -> list[str]:
    """Return the classes of the sections that a key may hold, alone or in a list."""
    references = [each.get("items", each).get("$ref", "") for each in _alternatives(value)]
    names = [reference.rpartition("/")[2] for reference in references]
    return [name for name in names if "properties" in sections.get(name, {})]


def _notes(value: dict[str, Any], required: bool) -> list[str]:
    """Return a key's choices, if it has a fixed set, and its default."""
    notes = []
    alternatives = _alternatives(value)
    if len(alternatives) == 1 and "enum" in alternatives[0]:
        *others, last = map(_as_yaml, alternatives[0]["enum"])
        notes.append(f"{', '.join(others)} or {last}")
    if required:
        notes.append("required")
    elif value.get("default") not in (None, [], {}):
        notes.append(f"default {_as_yaml(value['default'])}")
    return notes


def _as_yaml(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"
