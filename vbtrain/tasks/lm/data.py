"""The built-in data `documents` and `chat`."""

import logging
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from vbtrain.errors import InputError
from vbtrain.fields import Section
from vbtrain.files import cache_folder
from vbtrain.tasks.lm.cache import cached
from vbtrain.tasks.lm.corpus import Corpora, Corpus, Mixture
from vbtrain.tasks.lm.encode import Encoder
from vbtrain.tasks.lm.records import find_files
from vbtrain.tasks.lm.tokenizer import extended_tokenizer

log = logging.getLogger(__name__)

_NOTES = {
    "split": "are longer than the context, and are split",
    "cut": "are longer than the context, and are cut",
    "unanswered": "have no answer within the context, and are left out",
    "empty": "are empty, and are left out",
    "roles": "have a role other than system, developer, user, assistant and tool, whose messages are not learnt",
}


class Source(Section):
    path: str
    val_path: str | None = None
    test_path: str | None = None
    weight: PositiveFloat = 1.0
    name: str | None = None
    pattern: str | None = None
    field: str | None = None


def language_data(
    kind: str,
    split: str,
    tokenizer: str,
    path: str | None = None,
    val_path: str | None = None,
    test_path: str | None = None,
    sources: list[Source] | None = None,
    context: PositiveInt = 1024,
    pack: bool = False,
    val_fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.01,
    pattern: str = "*",
    field: str | None = None,
    cache: str | None = None,
    chat_template: str | None = None,
    add_tokens: list[str] | None = None,
) -> Corpora | None:
    if bool(path) == bool(sources) or (sources and (val_path or test_path)):
        raise InputError("give either `path`, or `sources` that each have their own paths.")
    sources = sources or [Source(path=path or "", val_path=val_path, test_path=test_path)]
    names = [source.name or Path(source.path).name.partition(".")[0] for source in sources]
    if len(set(names)) < len(names):
        raise InputError(f"two sources have the same name, among {names}. Give each a `name`.")
    if kind == "chat" and any([field, *(source.field for source in sources)]):
        raise InputError("a chat is read from `messages`, or `prompt` and `completion`. Remove `field`.")
    root = Path(cache) if cache else cache_folder() / "tokens"
    loaded, parts = extended_tokenizer(tokenizer, chat_template, add_tokens or ()), {}
    for name, source in zip(names, sources, strict=True):
        every = round(1 / val_fraction) if val_fraction and not source.val_path else 0
        paths = {"train": source.path, "val": source.path if every else source.val_path, "test": source.test_path}
        if not (chosen := paths.get(split)):
            continue
        encoder = Encoder(loaded, context, pack, None if kind == "chat" else source.field or field or "text")
        holdout = (every, split == "val") if every and split != "test" else (0, False)
        corpus = Corpus(cached(find_files(Path(chosen), source.pattern or pattern), encoder, holdout, root, chosen))
        _tell(corpus, f"{chosen} ({split})", kind)
        if len(corpus):
            parts[name] = corpus
        elif split == "train":
            raise InputError(f"{chosen} has nothing to learn from.")
        elif holdout[1]:
            log.warning(
                f"{chosen} is too small to hold out one in {every}. Raise `val_fraction`, or give a `val_path`."
            )
    corpora = list(parts.values())
    if split == "train" and len(sources) > 1:
        return Mixture(corpora, [source.weight for source in sources], len(loaded), pack)
    return Corpora(corpora, len(loaded), pack, list(parts) if len(sources) > 1 else ()) if parts else None


def _tell(corpus: Corpus, where: str, kind: str) -> None:
    for note, text in _NOTES.items():
        if count := corpus.notes.get(note):
            records = f"{corpus.notes['records']:,} {'chats' if kind == 'chat' else 'documents'}"
            log.log(logging.WARNING if kind == "chat" else logging.INFO, f"{where}: {count:,} of {records} {text}.")
