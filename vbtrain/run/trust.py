"""Keep a checkpoint's config from running code or contacting hosts, unless this user has launched the same before.

Each launch leaves an empty file for each such setting in the user's state folder, named by a hash of the setting.
"""

import hashlib
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from vbtrain.checkpoint.manifest import file_digest
from vbtrain.config.explain import ConfigLocations
from vbtrain.config.load import expand_shorthand
from vbtrain.config.schema import Config
from vbtrain.config.sync import SwarmSync
from vbtrain.errors import InputError
from vbtrain.files import state_folder
from vbtrain.membership.swarm.options import Endpoint
from vbtrain.redaction import Key, hide_secrets
from vbtrain.run.code import code_references, importable_files, is_installed, locate
from vbtrain.variables import map_texts, value_at

log = logging.getLogger(__name__)

TRUST_VARIABLE = "VBTRAIN_TRUST_CODE"


@dataclass(frozen=True)
class Permission:
    """A setting that runs code or reaches another host."""

    key: Key
    shown: str
    identities: Sequence[Any]  # it is allowed if this user has launched any one of these
    code_folder: Path | None = None  # set for the user's own code

    @property
    def markers(self) -> list[str]:
        """Return the name of the marker file for each identity."""
        texts = [json.dumps(identity, sort_keys=True) for identity in self.identities]
        return [hashlib.sha256(text.encode()).hexdigest() for text in texts]


def remember_launch(config: Config) -> None:
    """Record that this user has chosen to run this config."""
    folder = state_folder() / "launched"
    markers = [marker for permission in _permissions(config, config.to_plain()) for marker in permission.markers]
    if not markers:
        return
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        for marker in markers:
            (folder / marker).touch()
    except OSError as error:
        log.warning(
            f"Cannot write to {folder}: {error.strerror}. This launch is not recorded, so `vbtrain resume` will "
            "need --trust-code."
        )


def require_trust(config: Config, written: dict[str, Any], locations: ConfigLocations) -> None:
    """Refuse a stored config that names what this user has never launched.

    `written` is the config as it was stored, and `config` what overrides and a move of the project have made of it.
    What an override names is the user's own choice.
    """
    permissions = _permissions(config, hide_secrets(expand_shorthand(written)))
    stored = [
        permission
        for permission in permissions
        if not any(permission.key[: len(key)] == key for key in locations.overrides)
    ]
    _refuse_unknown(stored, locations.source)


def require_trusted_schedules(references: Mapping[str, str], source: str) -> None:
    """Refuse untrusted schedules in a run's history. `references` maps each as stored to its current path."""
    key = ("lr", "schedule")
    _refuse_unknown([_code_permission(key, now, stored, None) for stored, now in references.items()], source)


def _refuse_unknown(permissions: Sequence[Permission], source: str) -> None:
    """Raise InputError that lists the permissions for which this user has no marker file."""
    folder = state_folder() / "launched"
    unknown = [
        permission
        for permission in permissions
        if not any(os.path.exists(folder / name) for name in permission.markers)
    ]
    if unknown:
        lines = "".join(f"  {'.'.join(map(str, permission.key))}: {permission.shown}\n" for permission in unknown)
        raise InputError(
            f"{source} names code, trackers or peers that you have not launched on this machine:\n{lines}"
            f"Nothing has been run. If you trust them, add --trust-code or set {TRUST_VARIABLE}=1."
        )
    for permission in permissions:
        if permission.code_folder and not os.path.exists(folder / permission.markers[0]):  # it has been moved
            _drop_bytecode(permission.code_folder)


def _permissions(config: Config, written: dict[str, Any]) -> Iterator[Permission]:
    """Yield a permission for each setting that runs code or contacts a host."""
    for key, reference in code_references(config).items():
        # An optimizer's arguments are left out, as they change with every new learning rate.
        takes_arguments = key[-1] == "name" and key[0] != "optimizer"
        arguments = value_at(written, (*key[:-1], "args")) if takes_arguments else None
        yield _code_permission(key, reference, value_at(written, key), arguments or None)
    settings = _hub_code(config) | _trackers(config) | _swarm_addresses(config)
    for key, value in settings.items():
        shown = json.dumps(hide_secrets(value, key))
        yield Permission(key, shown, [[key, shown]])


def _code_permission(key: Key, reference: str, stored_reference: Any, arguments: Any) -> Permission:
    """Return the permission to run a function.

    The function has two identities. The first is its path, which survives an edit. The second is the hashes of all
    code in its folder, which survive a move. Both include its arguments, since a function that the user trusts may do
    harm with a stranger's arguments.
    """
    role = [name for name in key if isinstance(name, str)]
    root, files = locate(reference)
    identities = [[role, "place", str(root), reference, arguments]]
    is_users_own = bool(files) and not is_installed(root)
    if is_users_own and (contents := _contents(root)):
        identities.append([role, "content", contents, stored_reference, arguments])
    shown = f"{reference} with {json.dumps(arguments)}" if arguments else reference
    return Permission(key, shown, identities, root if is_users_own else None)


def _drop_bytecode(root: Path) -> None:
    """Delete Python's caches in a folder that is trusted for its source, since they could hold other code."""
    for file in importable_files(root) or ():
        if file.parent.name == "__pycache__":
            file.unlink(missing_ok=True)  # under torchrun, every worker does this at once


@cache
def _contents(root: Path) -> dict[str, str]:
    """Return the SHA-256 of each importable file in a folder. Python's caches of their bytecode are left out."""
    files = [file for file in importable_files(root) or () if file.parent.name != "__pycache__"]
    return {str(file.relative_to(root)): file_digest(file) for file in files}


def _hub_code(config: Config) -> dict[Key, Any]:
    """Return the arguments of a built-in model with which transformers would run code from a model's repository."""
    found: dict[Key, Any] = {}

    def note(text: str, key: Key) -> None:
        if "/" in text and any("implementation" in str(name) for name in key):  # a kernel from the hub
            found[key] = text

    if ":" not in config.model.name:
        map_texts(config.model.args, note, ("model", "args"))
        if config.model.args.get("trust_remote_code"):
            found["model", "args"] = config.model.args
    return found


def _trackers(config: Config) -> dict[Key, Any]:
    """Return where each tracker sends its rows. The names and tags of runs do not matter."""
    found: dict[Key, Any] = {}
    if wandb := config.log.wandb:
        found["log", "wandb"] = {"entity": wandb.entity, "project": wandb.project}
    if mlflow := config.log.mlflow:
        found["log", "mlflow"] = {"uri": mlflow.uri, "experiment": mlflow.experiment}
    return found


def _swarm_addresses(config: Config) -> dict[Key, Any]:
    """Return the swarm settings that contact other hosts, expose this one, or name its identity file."""
    sync = config.sync
    if not isinstance(sync, SwarmSync):
        return {}
    names = ["peers", "relays", "announce", "relay", "port_mapping", "identity"]
    if not Endpoint.parse(sync.listen, "listen").loopback:
        names.append("listen")
    return {("sync", name): getattr(sync, name) for name in names if getattr(sync, name)}
