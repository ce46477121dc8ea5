"""From records to samples: tokens, with flags that say where a document begins and which tokens are learnt."""

import bisect
import reprlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vbtrain.errors import InputError
from vbtrain.tasks.lm.records import Record

FIRST, LEARNT = 1, 2
_ROLES = {"system", "developer", "user", "assistant", "tool"}
Piece = tuple[NDArray[np.int64], NDArray[np.uint8]]  # n + 1 tokens make n inputs and n targets


@dataclass
class Encoded:
    """Of a block of records."""

    samples: list[list[Piece]] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)  # how many records there were, and how many were too long


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    context: int
    pack: bool
    field: str | None  # that holds a document's text; None for chats

    def __call__(self, records: Sequence[Record]) -> Encoded:
        encoded = Encoded(notes=Counter(records=len(records)))
        encode = self._document if self.field else self._chat
        pieces = [piece for record in records for piece in encode(record, encoded.notes)]
        encoded.samples = best_fit(pieces, self.context) if self.pack else [[piece] for piece in pieces]
        return encoded

    def _tokens(self, record: Record, text: str, special: bool) -> Any:
        try:
            return self.tokenizer(text, add_special_tokens=special, verbose=False).encodings[0]
        except (TypeError, ValueError):
            raise InputError(f"{record.place}: the text has half of a surrogate pair. Remove it.") from None

    def _document(self, record: Record, notes: Counter[str]) -> Iterator[Piece]:
        """One that is too long is split. Each piece begins with the last token of the one before."""
        row = record.value()
        if not isinstance(text := row if isinstance(row, str) else row.get(self.field), str):
            raise InputError(
                f"{record.place}: no text under '{self.field}'. It has {list(row)}. "
                "Set `field`, or leave the file out with `pattern`."
            )
        ids, end = self._tokens(record, text, special=True).ids if text else [], self.tokenizer.eos_token_id
        tokens = np.array(ids if ids[-1:] == [end] else [*ids, end])
        notes["split"] += len(tokens) > self.context + 1
        notes["empty"] += len(tokens) < 2
        for start in range(0, len(tokens) - 1, self.context):
            part = tokens[start : start + self.context + 1]
            yield _piece(part, np.ones(len(part), bool))

    def _chat(self, record: Record, notes: Counter[str]) -> Iterator[Piece]:
        text, answers, templated = self._render(record, notes)
        encoding = self._tokens(record, text, special=not templated)
        ends = np.array(encoding.offsets).reshape(-1, 2)[:, 1]
        learnt = np.any([(ends > start) & (ends <= stop) for start, stop in answers], 0)[: self.context + 1]
        notes["cut"] += len(ends) > self.context + 1
        if learnt[1:].any():
            last = int(np.flatnonzero(learnt)[-1]) + 1
            yield _piece(np.array(encoding.ids[:last]), learnt[:last])
        else:
            notes["unanswered"] += 1

    def _render(self, record: Record, notes: Counter[str]) -> tuple[str, list[tuple[int, int]], bool]:
        """The text, where the answers are in it, and whether the template made it."""
        row, tokenizer = record.value(), self.tokenizer
        plain = isinstance(row, dict) and all(isinstance(row.get(key), str) for key in ("prompt", "completion"))
        if plain and not tokenizer.chat_template:
            text = row["prompt"] + row["completion"] + tokenizer.eos_token
            return text, [(len(row["prompt"]), len(text))], False
        messages, first = _messages(record, row)
        if not tokenizer.chat_template:
            raise InputError(
                f"{record.place}: the tokenizer has no chat template. Name an instruct model's `tokenizer`."
            )
        roles, tools = {each["role"] for each in messages}, row.get("tools")
        notes["roles"] += not roles <= _ROLES

        def render(count: int, prompt: bool = False) -> str:
            try:
                return tokenizer.apply_chat_template(
                    messages[:count], tools, tokenize=False, add_generation_prompt=prompt
                )
            except Exception as error:  # the template is a program of the model's makers
                raise InputError(f"{record.place}: the chat template refuses these messages: {error}") from None

        text, answers = render(len(messages)), list[tuple[int, int]]()
        for number in (n for n in range(max(1, first), len(messages)) if messages[n]["role"] == "assistant"):
            before, through = render(number, prompt=True), render(number + 1)
            start = len(before) if text.startswith(before) else (answers[-1][1] if answers else 0)
            if text.startswith(before) and text.startswith(through):
                answers.append((start, len(through.rstrip("\n"))))
            elif (content := (messages[number].get("content") or "").strip()) and (
                at := text.find(content, start)
            ) >= 0:
                # Some templates write an answer otherwise once it is no longer the last.
                ended = text.startswith(tokenizer.eos_token, at + len(content))
                answers.append((at, at + len(content) + ended * len(tokenizer.eos_token)))
            else:
                raise InputError(f"{record.place}: the chat template hides message {number + 1}. Split the chat there.")
        if not answers:
            raise InputError(
                f"{record.place}: no message from the `assistant` answers an earlier one. "
                f"It has the roles {sorted(roles)}."
            )
        return text, answers, True


def _messages(record: Record, row: Any) -> tuple[list[Any], int]:
    """Also returns the number of the first that may be learnt from."""
    if isinstance(row, dict) and row.get("messages") is not None:
        parts: list[Any] = [[], row["messages"]]
    elif isinstance(row, dict) and {"prompt", "completion"} <= row.keys():
        pairs = (("user", row["prompt"]), ("assistant", row["completion"]))
        parts = [[{"role": role, "content": each}] if isinstance(each, str) else each for role, each in pairs]
    else:
        found = list(row) if isinstance(row, dict) else "plain text"
        raise InputError(
            f"{record.place}: a chat is a JSONL or Parquet row with `messages`, or `prompt` and `completion`. "
            f"This has {found}."
        )
    messages = [each for part in parts for each in (part if isinstance(part, list) else [None])]
    for number, message in enumerate(messages, 1):
        if not _is_message(message):
            raise InputError(
                f"{record.place}: messages are a list, and each has a `role` and a text as its `content`. "
                f"Message {number} is {reprlib.repr(message)}."
            )
    return messages, len(parts[0])


def _is_message(value: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(value.get("role"), str)):
        return False
    return isinstance(content := value.get("content"), str) or (content is None and bool(value.get("tool_calls")))


def _piece(tokens: NDArray[np.int64], learnt: NDArray[np.bool_]) -> Piece:
    flags = learnt.astype(np.uint8) * np.uint8(LEARNT)
    flags[0] = FIRST
    return tokens, flags


def best_fit(pieces: Sequence[Piece], context: int) -> list[list[Piece]]:
    """The longest first, each into the fullest sample that has room (Ding et al. 2024). No piece is split."""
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
