"""Find the files of each split, from a file, a folder, a glob, a URL, a name on the Hugging Face hub, or several.

Whatever follows the hub's conventions is left to the `datasets` library: hub names, the folders of `save_to_disk`, the
`configs` of a data set's card, and splits that are told by the names of files and folders.
"""

import fnmatch
import functools
import glob
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vbtrain.buckets.cache import fetch_once
from vbtrain.errors import RELATIVE_PATHS, InputError
from vbtrain.tasks.catalog import HUB_NAME
from vbtrain.tasks.lm.records import format_of
from vbtrain.tasks.lm.tokenizer import require_extra

Splits = dict[str, list[Path]]

WHOLE = ""  # the name of the only split of data that has none
_USUAL_NAMES = {"train": ("train",), "val": ("validation", "val", "valid", "dev"), "test": ("test",)}
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog)(\..*)?|dataset_infos?\.json", re.IGNORECASE
)
_SPLIT_WORD = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)(?![a-z])")


@dataclass(frozen=True)
class Selection:
    """The keys of a config that choose among the files of a data set."""

    pattern: str = "*"
    subset: str | None = None
    splits: Mapping[str, str] = field(default_factory=dict)  # from "train", "val" or "test" to the data set's name
    rows_only: bool = False  # chats cannot be in plain text


def files_of(paths: Sequence[str], split: str, selection: Selection, required: bool) -> list[Path]:
    """Return the files of a split. If it is `required`, data without splits counts as that split."""
    files = []
    for path in paths:
        splits = find_splits(path, selection)
        chosen = selection.splits.get(split)
        name = next((name for name in ([chosen] if chosen else _USUAL_NAMES[split]) if name in splits), None)
        if name is not None:
            files += splits[name]
        elif required and not chosen and len(splits) == 1:
            files += next(iter(splits.values()))
        elif required and WHOLE in splits and split != "train":  # a `val_path` beside a data set with splits
            files += splits[WHOLE]
        elif WHOLE in splits and chosen:
            raise InputError(f"{path} has no splits, so there is no '{chosen}'. Remove `splits`.")
        elif required or chosen:
            raise InputError(
                f"{path} has the splits {sorted(splits)}, and no '{chosen or split}'. "
                f"Choose one with `splits: {{{split}: NAME}}`."
            )
    return list(dict.fromkeys(files))


def find_splits(name: str, selection: Selection) -> Splits:
    path = Path(fetch_once(name))
    if path.is_dir():
        return _folder_splits(path, selection)
    if not path.exists() and HUB_NAME.fullmatch(name) and not _is_data_file(path):
        return _download(name, selection.subset)
    _refuse_subset(name, selection)
    if path.is_file():
        return {WHOLE: [path]}
    matches = [Path(match) for match in sorted(glob.glob(_escape_existing_folders(path), recursive=True))]
    if not matches:
        raise InputError(f"there is no file or folder {name}. {RELATIVE_PATHS}")
    files = []
    for match in matches:
        files += _visible_files(match, selection.pattern) if match.is_dir() else [match]
    return {WHOLE: files}


@functools.cache
def _download(name: str, subset: str | None) -> Splits:
    """Return the files in which `datasets` keeps a data set of the hub. It also finds them when offline."""
    with _datasets(f"there is no file or folder {name}, and the Hugging Face hub does not give it") as datasets:
        return _arrow_files(datasets.load_dataset(name, subset))


def _escape_existing_folders(path: Path) -> str:
    """Return a glob in which the folders that exist are escaped, since their names may have brackets."""
    base = next(parent for parent in (*path.parents, Path()) if parent.is_dir())
    return str(Path(glob.escape(str(base))) / path.relative_to(base))


def _visible_files(folder: Path, pattern: str) -> list[Path]:
    files = []
    for path in folder.rglob("*"):
        hidden = any(part.startswith((".", "__pycache__", "__MACOSX")) for part in path.relative_to(folder).parts)
        if not hidden and fnmatch.fnmatch(path.name, pattern) and path.is_file():
            files.append(path)
    return sorted(files)


def _folder_splits(folder: Path, selection: Selection) -> Splits:
    saved = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    if saved or (folder / "dataset_dict.json").is_file():
        _refuse_subset(folder, selection)
        with _datasets(f"{folder} cannot be read as the output of save_to_disk") as datasets:
            return _arrow_files(datasets.load_from_disk(str(folder), keep_in_memory=False))
    files = _visible_files(folder, selection.pattern)
    if not files:
        raise InputError(f"{folder} has no file that matches '{selection.pattern}'.")
    if _card_lists_files(folder):
        with _datasets(f"the `configs` in {folder / 'README.md'} cannot be used") as datasets:
            listed = datasets.load_dataset_builder(str(folder.absolute()), selection.subset).config.data_files
        return {str(name): _among(files, paths) for name, paths in listed.items()}
    _refuse_subset(folder, selection)
    data = _data_files(files, selection.rows_only)
    if not data:
        return {WHOLE: files}
    return _splits_by_name(folder, data) or {WHOLE: data if any(map(_has_rows, data)) else files}


def _data_files(files: list[Path], rows_only: bool) -> list[Path]:
    """Return the files that hold a data set, or none if the folder is mostly something else, such as source code."""
    files = [path for path in files if not _ABOUT_THE_DATA.fullmatch(path.name)]
    if rows_only:
        return [path for path in files if _has_rows(path)]
    data = [path for path in files if _is_data_file(path)]
    others = [path for path in files if not _is_data_file(path)]
    if _bytes(data) <= _bytes(others):
        return []
    in_splits = any(_SPLIT_WORD.search(path.name) or _SPLIT_WORD.fullmatch(path.parent.name) for path in data)
    return data if in_splits else files


def _splits_by_name(folder: Path, files: list[Path]) -> Splits:
    """Return the splits that the names of files or folders tell, or none."""
    named = sum(bool(_SPLIT_WORD.search(str(path.relative_to(folder)))) for path in files)
    if not named or (named <= len(files) / 2 and not any(map(_has_rows, files))):
        return {}  # in the second case, these are documents of which some have such a word in their titles
    with _datasets(f"cannot tell the splits of {folder}") as datasets:
        base = str(folder.absolute())
        listed = datasets.data_files.DataFilesDict.from_patterns(datasets.data_files.get_data_patterns(base), base)
    splits = {str(name): found for name, paths in listed.items() if (found := _among(files, paths))}
    assigned = [path for paths in splits.values() for path in paths]
    left_over = sorted(set(files) - set(assigned))
    if len(splits) < 2 and not (splits and left_over):
        return {}
    if not left_over and len(assigned) == len(files):
        return splits
    if splits.keys() == {"train"}:
        return {}  # nothing that is held out would be trained on
    unclear = left_over[0] if left_over else next(path for path in assigned if assigned.count(path) > 1)
    raise InputError(
        f"{folder} has files of the splits {sorted(splits)}, and it is unclear where {unclear.relative_to(folder)} "
        f"belongs. Name the files in `path` and `val_path`, or train on all with the glob {folder / '*'}."
    )


def _card_lists_files(folder: Path) -> bool:
    card = folder / "README.md"
    if not card.is_file():
        return False
    with card.open(encoding="utf-8-sig", errors="replace") as file:
        front_matter = re.match(r"---\n(.*?)\n---", file.read(1 << 24), re.DOTALL)
    return bool(front_matter and re.search(r"^configs:", front_matter[1], re.MULTILINE))


def _refuse_subset(place: object, selection: Selection) -> None:
    if selection.subset:
        raise InputError(f"{place} has no subsets, as only a data set's card can list them. Remove `subset`.")


def _among(files: list[Path], paths: Iterable[str]) -> list[Path]:
    """Return those of `files` that `datasets` has named, however it spells their paths."""
    named = {Path(path).resolve() for path in paths}
    return [file for file in files if file.resolve() in named]


def _arrow_files(loaded: Any) -> Splits:
    splits = loaded if isinstance(loaded, dict) else {WHOLE: loaded}
    return {str(name): [Path(each["filename"]) for each in split.cache_files] for name, split in splits.items()}


def _has_rows(path: Path) -> bool:
    return format_of(path) != "text"


def _is_data_file(path: Path) -> bool:
    return _has_rows(path) or ".txt" in path.suffixes


def _bytes(files: list[Path]) -> int:
    return sum(path.stat().st_size for path in files)


@contextmanager
def _datasets(failure: str) -> Iterator[Any]:
    """Yield the `datasets` module, and turn its errors into one that begins with `failure`."""
    require_extra("datasets", "this data set")
    import datasets

    datasets.disable_progress_bars()  # every worker would draw its own
    try:
        yield datasets
    except Exception as error:  # it passes on those of the network, of Arrow and of its own
        cause = " ".join(str(error.__cause__ or error).strip().splitlines()[:2])
        advice = " Choose one with `subset`." if "Config name is missing" in cause else ""
        raise InputError(f"{failure}: {cause}{advice}") from None
