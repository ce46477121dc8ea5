"""Turn records into samples: tokens, with flags that say where a document begins and which tokens are learnt."""

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vbtrain.errors import InputError
from vbtrain.tasks.lm import messages
from vbtrain.tasks.lm.records import Record
from vbtrain.tasks.lm.rowmap import RowMap
from vbtrain.tasks.lm.template import ChatTemplate
from vbtrain.tasks.lm.turns import MaskedText, render_turns
from vbtrain.tasks.lm.windows import all_tokens, first_tokens

FIRST = 1  # the flag of a document's first token
LEARNT = 2  # the flag of a token that counts for the loss
_CHARACTERS_PER_TOKEN = 4  # roughly; it only saves counting the tokens of a short prompt

Piece = tuple[NDArray[np.uint32], NDArray[np.uint8]]  # n + 1 tokens make n inputs and n targets


@dataclass
class Notes:
    """Counts the unusual records by kind, and keeps the place of the first of each kind, to tell the user."""

    counts: Counter[str] = field(default_factory=Counter)
    first_places: dict[str, str] = field(default_factory=dict)

    def add(self, kind: str, record: Record) -> None:
        self.counts[kind] += 1
        self.first_places.setdefault(kind, record.place)

    def extend(self, later: "Notes") -> None:
        self.counts += later.counts
        self.first_places = later.first_places | self.first_places


@dataclass(frozen=True)
class Encoder:
    """Turns a block of records into samples, each of which is a list of pieces."""

    tokenizer: Any
    context: int
    pack: bool
    field: str | None  # that holds a document's text; None for chats
    template: ChatTemplate | None = None
    row_map: RowMap | None = None

    @property
    def columns(self) -> Sequence[str] | None:
        """Return the columns to read from a table, or None for all."""
        if self.row_map:
            return None
        return [self.field] if self.field else messages.COLUMNS

    def __call__(self, records: Sequence[Record]) -> tuple[list[list[Piece]], Notes]:
        notes = Notes(Counter(records=len(records)))
        pieces: list[Piece] = []
        for record in records:
            try:
                pieces += self._pieces(record, notes)
            except InputError as error:
                raise InputError(f"{record.place}: {error}") from None
        return best_fit(pieces, self.context) if self.pack else [[piece] for piece in pieces], notes

    def _pieces(self, record: Record, notes: Notes) -> Iterator[Piece]:
        row = record.value()
        if self.row_map:
            row = self.row_map({"text": row} if isinstance(row, str) else row)
        if row is None:
            notes.add("dropped", record)
        elif self.field:
            yield from self._document(self._text_of(row), record, notes)
        elif isinstance(row, dict):
            yield from self._chat(_known_columns(row, messages.COLUMNS), record, notes)
        else:
            raise InputError("a chat is a row of a JSON, CSV, Parquet or Arrow file. This is plain text.")

    def _text_of(self, row: str | dict[str, Any]) -> str:
        assert self.field
        text = row if isinstance(row, str) else _known_columns(row, [self.field]).get(self.field)
        if not isinstance(text, str):
            raise InputError(
                f"no text under '{self.field}'. It has {list(row)}. "
                "Set `field` or `map`, or leave the file out with `pattern`."
            )
        return text

    def _document(self, text: str, record: Record, notes: Notes) -> Iterator[Piece]:
        """Yield a document in pieces that fit the context. Each begins with the last token of the one before."""
        if not text:
            notes.add("empty", record)
            return
        tokens = all_tokens(self.tokenizer, text, special=self._lacks_start(text))
        end = self.tokenizer.eos_token_id
        if not len(tokens) or tokens[-1] != end:
            tokens = np.append(tokens, np.uint32(end))
        if len(tokens) > self.context + 1:
            notes.add("split", record)
        if len(tokens) < 2:
            notes.add("empty", record)
        for start in range(0, len(tokens) - 1, self.context):
            part = tokens[start : start + self.context + 1]
            yield _piece(part, np.ones(len(part), bool))

    def _lacks_start(self, text: str) -> bool:
        """Return whether the tokenizer must add the start token. A text from a template already has it."""
        return not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))

    def _chat(self, row: dict[str, Any], record: Record, notes: Notes) -> Iterator[Piece]:
        chat = messages.read_chat(row)
        if not chat.answers:
            notes.add("weightless", record)
            return
        cut = False
        if self.template:
            turns = render_turns(self.template, chat, self._is_far_too_long)
            texts = turns.texts
            cut = turns.cut
            if turns.incomplete:
                notes.add("incomplete", record)
            if any(message["role"] not in messages.ROLES for message in chat.messages):
                notes.add("roles", record)
        else:
            texts = [self._without_template(row)]
        pieces = []
        for text in texts:
            piece, too_long = self._masked_piece(text)
            cut |= too_long
            pieces += [piece] if piece else []
        if cut:
            notes.add("cut" if pieces else "unanswered", record)
        yield from pieces

    def _is_far_too_long(self, prompt: str) -> bool:
        """Return whether to give up on a chat. Somewhat beyond the context, a later prompt may be shorter again."""
        limit = 2 * self.context
        worth_counting = len(prompt) > _CHARACTERS_PER_TOKEN * limit
        return worth_counting and len(first_tokens(self.tokenizer, prompt, False, limit + 1).ids) > limit

    def _without_template(self, row: dict[str, Any]) -> MaskedText:
        if not all(isinstance(row.get(key), str) for key in ("prompt", "completion")):
            raise InputError(
                "the tokenizer has no chat template. Set `chat_template` to a Jinja file, or to an instruct model."
            )
        text = row["prompt"] + row["completion"] + self.tokenizer.eos_token
        return MaskedText(text, [(len(row["prompt"]), len(text))])

    def _masked_piece(self, masked: MaskedText) -> tuple[Piece | None, bool]:
        """Return the tokens up to the last learnt one within the context, and whether the text is longer than that."""
        special = not self.template and self._lacks_start(masked.text)
        ids, offsets = first_tokens(self.tokenizer, masked.text, special, count=self.context + 2)
        learnt = np.zeros(len(ids), bool)
        for start, end in masked.spans:
            learnt |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
        too_long = len(ids) > self.context + 1
        learnt = learnt[: self.context + 1]
        if not learnt[1:].any():
            return None, too_long
        length = int(np.flatnonzero(learnt)[-1]) + 1
        return _piece(ids[:length], learnt[:length]), too_long


def _known_columns(row: dict[str, Any], known: Sequence[str]) -> dict[str, Any]:
    """Return the row with the `known` names, also where a header has other capitals or spaces around it."""
    spellings = {name.casefold(): name for name in known if name not in row}
    return {spellings.get(str(key).strip().casefold(), key): value for key, value in row.items()}


def _piece(tokens: NDArray[np.uint32], learnt: NDArray[np.bool_]) -> Piece:
    flags = learnt.astype(np.uint8) * np.uint8(LEARNT)
    flags[0] = FIRST
    return tokens, flags


def best_fit(pieces: Sequence[Piece], context: int) -> list[list[Piece]]:
    """Pack whole pieces into samples, longest first, each into the fullest one that has room (Ding et al. 2024)."""
    samples: list[list[Piece]] = []
    rooms: list[tuple[int, int]] = []  # ascending, each with its sample's number
    for piece in sorted(pieces, key=lambda each: -len(each[0])):
        length = len(piece[0]) - 1
        if (place := bisect.bisect_left(rooms, (length, 0))) == len(rooms):
            rooms.append((context, len(samples)))
            samples.append([])
        room, number = rooms.pop(place)
        samples[number].append(piece)
        if room > length:
            bisect.insort(rooms, (room - length, number))
    return samples
