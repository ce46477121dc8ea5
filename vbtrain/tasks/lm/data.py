"""The built-in data `documents` and `chat`."""

import logging
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from vbtrain.errors import InputError
from vbtrain.fields import Section
from vbtrain.files import cache_folder
from vbtrain.schedule.mixture import Weight, parse_weight
from vbtrain.tasks.lm.cache import Holdout, cached_tokens
from vbtrain.tasks.lm.corpus import Corpora, Corpus, Mixture
from vbtrain.tasks.lm.encode import Encoder
from vbtrain.tasks.lm.locate import Selection, files_of
from vbtrain.tasks.lm.rowmap import RowMap
from vbtrain.tasks.lm.template import ChatTemplate
from vbtrain.tasks.lm.tokenizer import extended_tokenizer

log = logging.getLogger(__name__)

Paths = str | list[str]
SplitNames = dict[Literal["train", "val", "test"], str]

_EXPECTED_NOTES = {
    "split": "are longer than the context, and are split",
    "empty": "are empty, and are left out",
    "dropped": "are dropped by `map`",
    "weightless": "have only answers with `weight: 0`, and are left out",
}
_WARNING_NOTES = {
    "cut": "are longer than the context, and are truncated",
    "unanswered": "have no answer within the context, and are left out",
    "incomplete": "have tool calls, reasoning or text that the chat template does not write for the model",
    "roles": "have a role other than system, developer, user, assistant and tool, whose messages are not learnt",
}


class Source(Section):
    """One data set of a mixture. A key that it leaves out is taken from `data.args`."""

    path: Paths
    val_path: Paths | None = None
    test_path: Paths | None = None
    weight: Annotated[Weight, BeforeValidator(parse_weight)] = 1.0
    name: str | None = None
    pattern: str | None = None
    field: str | None = None
    map: str | None = None
    subset: str | None = None
    splits: SplitNames | None = None


def language_data(
    kind: str,
    split: str,
    tokenizer: str,
    path: Paths | None = None,
    val_path: Paths | None = None,
    test_path: Paths | None = None,
    sources: list[Source] | None = None,
    context: PositiveInt = 1024,
    pack: bool = False,
    val_fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.01,
    pattern: str = "*",
    field: str | None = None,
    cache: str | None = None,
    chat_template: str | None = None,
    add_tokens: list[Annotated[str, Field(min_length=1)]] | None = None,
    map: str | None = None,
    subset: str | None = None,
    splits: SplitNames | None = None,
) -> Corpora | None:
    """Return a split of `documents` or `chat`, or None if the data has no such split."""
    if bool(path) == bool(sources) or (sources and (val_path or test_path)):
        raise InputError("give either `path`, or `sources` that each have their own paths.")
    shared: dict[str, Any] = {"pattern": pattern, "field": field, "map": map, "subset": subset, "splits": splits}
    sources = sources or [Source(path=path or "", val_path=val_path, test_path=test_path)]
    sources = [Source(**shared | source.model_dump(exclude_none=True)) for source in sources]
    names = [source.name or _default_name(source.path) for source in sources]
    if len(set(names)) < len(names):
        raise InputError(f"two sources have the same name, among {names}. Give each a `name`.")
    if kind == "chat" and any(source.field for source in sources):
        raise InputError("a chat is read from columns with known names. Remove `field`, and convert rows with `map`.")
    root = Path(cache) if cache else cache_folder() / "tokens"
    loaded = extended_tokenizer(tokenizer, chat_template, add_tokens or ())
    template = ChatTemplate(loaded) if kind == "chat" and loaded.chat_template else None
    parts = {}
    for name, source in zip(names, sources, strict=True):
        files, holdout, label = _choose_files(source, kind, split, val_fraction)
        if not files and split != "train":
            continue
        text_field = None if kind == "chat" else source.field or "text"
        encoder = Encoder(loaded, context, pack, text_field, template, RowMap(source.map) if source.map else None)
        corpus = Corpus(cached_tokens(files, encoder, holdout, root, label))
        _log_notes(corpus, f"{label} ({split})", kind)
        if len(corpus):
            parts[name] = corpus
        elif split == "train":
            reasons = "".join(f" {sentence}" for sentence in _describe_notes(corpus, kind).values())
            raise InputError(f"{label} has nothing to learn from.{reasons}")
        elif holdout.wanted:
            log.warning(
                f"{label} has too few rows or files to hold out one in {holdout.every}, so it is not evaluated. "
                "Raise `val_fraction`, or give a `val_path`."
            )
    if split == "train":
        return Mixture(parts, [source.weight for source in sources], len(loaded), pack)
    return Corpora(parts, len(loaded), pack, label_sources=len(sources) > 1) if parts else None


def _as_list(paths: Paths | None) -> list[str]:
    return [paths] if isinstance(paths, str) else paths or []


def _default_name(paths: Paths) -> str:
    """Return the name of the first file or folder, without its suffixes. For a glob, it is that of the folder."""
    if not paths:
        raise InputError("a source's `path` is empty. Name a file, a folder or a data set.")
    path = Path(_as_list(paths)[0])
    while re.search(r"[*?]", path.name):
        path = path.parent
    return path.name.partition(".")[0]


def _choose_files(source: Source, kind: str, split: str, val_fraction: float) -> tuple[list[Path], Holdout, str]:
    """Return a split's files, which of their rows belong to it, and a name for it in messages."""
    selection = Selection(source.pattern or "*", source.subset, dict((source.splits or {}).items()), kind == "chat")
    own_paths = _as_list({"val": source.val_path, "test": source.test_path}.get(split))
    if own_paths:
        return files_of(own_paths, split, selection, required=True), Holdout(), ", ".join(own_paths)
    paths = _as_list(source.path)
    label = ", ".join(paths)
    if split == "test":
        return files_of(paths, "test", selection, required=False), Holdout(), label
    if split not in ("train", "val"):
        return [], Holdout(), label
    train_files = files_of(paths, "train", selection, required=True)
    val_files = [] if source.val_path else files_of(paths, "val", selection, required=False)
    val_files = [file for file in val_files if file not in train_files]
    if source.val_path or val_files or not val_fraction:
        return train_files if split == "train" else val_files, Holdout(), label
    return train_files, Holdout(round(1 / val_fraction), wanted=split == "val"), label


def _describe_notes(corpus: Corpus, kind: str) -> dict[str, str]:
    """Return a sentence for each kind of note that the encoder has made."""
    records = f"{corpus.notes.get('records', 0):,} {'chats' if kind == 'chat' else 'documents'}"
    sentences = {}
    for note, text in (_EXPECTED_NOTES | _WARNING_NOTES).items():
        if count := corpus.notes.get(note):
            first = f" The first is {corpus.first_places[note]}." if note in _WARNING_NOTES else ""
            sentences[note] = f"{count:,} of {records} {text}.{first}"
    return sentences


def _log_notes(corpus: Corpus, where: str, kind: str) -> None:
    for note, sentence in _describe_notes(corpus, kind).items():
        log.log(logging.WARNING if note in _WARNING_NOTES else logging.INFO, f"{where}: {sentence}")
