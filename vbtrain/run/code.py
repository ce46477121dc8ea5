"""Find the user's code that a config names, and hash its files. None of that code is imported."""

import ast
import importlib.util
import os
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from vbtrain.checkpoint.manifest import file_digest
from vbtrain.config.paths import FUNCTIONS, ROW_FUNCTIONS, key_pattern
from vbtrain.config.schema import Config
from vbtrain.redaction import Key
from vbtrain.tasks.catalog import LANGUAGE_DATA
from vbtrain.variables import map_texts

_INSTALLED = {"site-packages", "dist-packages"}
_MAX_FILES = 1000  # for one function; imports beyond these are not followed
_MOST_ENTRIES = 20_000  # that `importable_files` looks at


def code_references(config: Config) -> dict[Key, str]:
    """Return each `file.py:function` and `module:function` in a config, by its key."""
    patterns = (*FUNCTIONS, *ROW_FUNCTIONS) if config.data.name in LANGUAGE_DATA else FUNCTIONS
    references: dict[Key, str] = {}

    def note(text: str, key: Key) -> None:
        if ":" in text and key_pattern(key) in patterns:
            references[key] = text

    map_texts(config.values(), note)
    return references


def code_digests(config: Config) -> dict[str, str]:
    """Return the SHA-256 of each of the user's files that a config names, or that those files import, by path."""
    digests: dict[str, str] = {}
    for reference in set(code_references(config).values()):
        digests |= digests_of(reference)
    return dict(sorted(digests.items()))


def digests_of(reference: str) -> dict[str, str]:
    """Return the SHA-256 of the file that defines a function, and of the files beside it that it imports.

    Installed packages are left out.
    """
    root, files = locate(reference)
    if is_installed(root):
        return {}
    for file in files:  # the list grows as imports are found
        if len(files) < _MAX_FILES:
            files += [imported for imported in dict.fromkeys(_imported_files(file, root)) if imported not in files]
    return {str(file): file_digest(file) for file in files}


def is_installed(folder: Path) -> bool:
    """Return whether a folder holds installed packages, as opposed to the user's own code."""
    return bool(_INSTALLED & set(folder.parts))


def importable_files(root: Path) -> list[Path] | None:
    """Return every file that Python could import from a folder, or None if the folder is too large to search."""
    files: list[Path] = []
    entries = 0
    for folder, subfolders, names in os.walk(root, followlinks=True):
        entries += len(subfolders) + len(names)
        if entries > _MOST_ENTRIES:
            return None
        subfolders[:] = [name for name in subfolders if name.isidentifier()]
        files += [Path(folder, name) for name in names if name.endswith((".py", ".pyc", ".so"))]
    return sorted(file for file in files if file.is_file() and os.access(file, os.R_OK))


def locate(reference: str) -> tuple[Path, list[Path]]:
    """Return the folder from which a function's module is imported, and the files that importing it runs first."""
    module = reference.rpartition(":")[0]
    if module.endswith(".py"):
        readable = os.access(module, os.R_OK) and os.path.isfile(module)
        return Path(module).parent, ([Path(module)] if readable else [])
    package = module.partition(".")[0]
    spec = package and (importlib.util.find_spec(package) or PathFinder.find_spec(package, [os.getcwd()]))
    places = [*(spec.submodule_search_locations or ()), spec.origin or ""] if spec else [""]
    if not os.path.isabs(places[0]):  # it is missing, or built into Python
        return Path(os.sep), []
    root = Path(places[0]).parent
    return root, list(_module_files(root, module))


def _imported_files(file: Path, root: Path) -> Iterator[Path]:
    """Yield the files that `file` imports, looking for absolute imports under `root`."""
    try:
        nodes: Any = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):  # importing the file will report that
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(root, alias.name)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.parents):
            start = file.parents[node.level - 1] if node.level else root
            for alias in node.names:
                yield from _module_files(start, f"{node.module or ''}.{alias.name}")


def _module_files(folder: Path, module: str) -> Iterator[Path]:
    """Yield the files under `folder` that importing a dotted name runs: each package's, and the module's own."""
    for name in filter(None, module.split(".")):
        for file in (folder / name / "__init__.py", folder / f"{name}.py"):
            if os.path.isfile(file) and os.access(file, os.R_OK):
                yield file
        folder /= name
