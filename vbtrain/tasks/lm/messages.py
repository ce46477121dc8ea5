"""Read a row in any of the common forms of chat data as one list of messages, in the form that transformers uses."""

import ast
import json
import re
import reprlib
import unicodedata
from dataclasses import dataclass
from typing import Any

from vbtrain.errors import InputError

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
_ALPACA_COLUMNS = ("instruction", "input", "output", "history")
COLUMNS = (*_MESSAGE_COLUMNS, *_ALPACA_COLUMNS, "prompt", "completion", "system", "tools", "chat_template_kwargs")

_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bing", "bard", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_STRING_OR_GAP = re.compile(r"""(?P<string>'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+")|\}\s+\{""")


@dataclass(frozen=True)
class Chat:
    """A conversation, and which of its messages are to be learnt."""

    messages: list[Message]
    answers: list[int]  # indices into `messages`
    tools: list[Any] | None
    template_arguments: dict[str, Any]


def read_chat(row: dict[str, Any]) -> Chat:
    """Return the chat in a row. The caller adds the row's place to any error."""
    prompt, completion = _raw_messages(row)
    messages = [_read_message(raw, number) for number, raw in enumerate([*prompt, *completion], 1)]
    weights = [message.pop("weight", 1) for message in messages]
    first = max(1, len(prompt))  # the very first message has no prompt, so it cannot be an answer
    candidates = [index for index in range(first, len(messages)) if messages[index]["role"] == "assistant"]
    if not candidates:
        roles = sorted({message["role"] for message in messages})
        raise InputError(
            f"no message from the `assistant` answers an earlier one. It has the roles {roles}. "
            "Correct the row, or drop it with `map`."
        )
    answers = [index for index in candidates if weights[index]]
    if row.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(row, "system")})
        answers = [index + 1 for index in answers]
    tools = [_structured({"tools": tool}, "tools", dict) for tool in _structured(row, "tools", list) or ()]
    return Chat(messages, answers, tools or None, _structured(row, "chat_template_kwargs", dict) or {})


def _raw_messages(row: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """Return the messages that are only read, and then those whose answers are learnt."""
    for column in _MESSAGE_COLUMNS:
        if row.get(column) not in (None, ""):
            return [], _structured(row, column, list)
    if row.get("prompt") is not None and row.get("completion") is not None:
        return _as_messages(row, "prompt", "user"), _as_messages(row, "completion", "assistant")
    if row.get("instruction") is not None and row.get("output") is not None:
        return [], _alpaca_messages(row)
    present = [key for key, value in row.items() if value is not None]
    raise InputError(
        "a chat is a row with `messages`, `conversations`, `prompt` and `completion`, or `instruction` and `output`. "
        f"This has {present}. Convert it with `map`."
    )


def _as_messages(row: dict[str, Any], column: str, role: str) -> list[Any]:
    value = row[column]
    if isinstance(value, str) and value.startswith(('[{"', "[{'")):  # perhaps messages in a cell of a CSV file
        parsed = _parse(value)
        if isinstance(parsed, list) and all(isinstance(each, dict) and "role" in each for each in parsed):
            return parsed
    return value if isinstance(value, list) else [{"role": role, "content": _text(row, column)}]


def _alpaca_messages(row: dict[str, Any]) -> list[Message]:
    question = "\n\n".join(text for text in (_text(row, "instruction"), _text(row, "input")) if text)
    messages = []
    for pair in [*(_structured(row, "history", list) or []), [question, _text(row, "output")]]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError(f"`history` is a list of [question, answer] pairs. It has {reprlib.repr(pair)}.")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return messages


def _text(row: dict[str, Any], column: str) -> str:
    """Return a column's text. A whole number is written as it would be in a CSV file."""
    value = row.get(column)
    if value is None:
        return ""
    if isinstance(value, str) or type(value) is int:
        return str(value)
    raise InputError(f"`{column}` must be a text, and is {reprlib.repr(value)}. Convert it with `map`.")


def _structured(row: dict[str, Any], key: str, kind: type) -> Any:
    """Return a list or a dictionary, which may be stored as a text. An empty one may be None."""
    value = row.get(key)
    if value is None or value == "":
        return None
    parsed = _parse(value) if isinstance(value, str) else value
    if not isinstance(parsed, kind):
        raise InputError(f"`{key}` must be a {kind.__name__}, or one written as JSON. It is {reprlib.repr(value)}.")
    return parsed


def _parse(text: str) -> Any:
    """Parse JSON, or the Python literal that pandas writes into a cell. Return None for anything else."""
    for parse in (json.loads, _parse_literal):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _parse_literal(text: str) -> Any:
    """Parse a Python literal, or NumPy's form of a list of dictionaries, which has no commas between them."""
    return ast.literal_eval(_STRING_OR_GAP.sub(lambda match: match["string"] or "}, {", text))


def _read_message(raw: Any, number: int) -> Message:
    """Return a message with a usual role, a text as its content, and no key whose value is None."""
    message = {key: value for key, value in raw.items() if value is not None} if isinstance(raw, dict) else {}
    for sharegpt_key, key in (("from", "role"), ("value", "content")):
        if key not in message and sharegpt_key in message:
            message[key] = message.pop(sharegpt_key)
    role = message.get("role")
    if "function_call" in message:  # the older form of OpenAI's API
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    calls = _structured(message, "tool_calls", list)
    message.pop("tool_calls", None)
    content = message.get("content", "" if calls else None)
    if not isinstance(role, str) or not isinstance(content, str | list):
        raise InputError(
            "messages are a list, and each has a `role` and a text as its `content`. "
            f"Message {number} is {reprlib.repr(raw)}."
        )
    name = unicodedata.normalize("NFKC", role).lower().strip(" \t\n.:")
    message["role"] = _ROLE_ALIASES.get(name, name if name in ROLES else role)
    message["content"] = content
    if isinstance(content, list):
        message |= _join_parts(content, number)
    if name == "function_call":
        calls = _sharegpt_calls(message["content"], number)
        message["content"] = ""
    if calls:
        message["tool_calls"] = [_read_call(call, number) for call in calls]
    for key in REASONING_KEYS:
        if reasoning := _text(message, key):
            message["reasoning_content"] = reasoning
            break
    for key in REASONING_KEYS[1:]:
        message.pop(key, None)
    if message.get("weight") in ("0", "1"):
        message["weight"] = int(message["weight"])
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f"message {number} has the `weight` {reprlib.repr(message['weight'])}. It must be 0 or 1.")
    return message


def _join_parts(parts: list[Any], number: int) -> Message:
    """Return the content, and the reasoning if there is any, of a message that is given as a list of parts."""
    joined = {"content": ""}
    for part in parts:
        fields = part if isinstance(part, dict) else {"text": part}
        kind = fields.get("type") or "text"
        text = next((fields[key] for key in ("text", "thinking", "content", "value") if fields.get(key)), "")
        if kind not in (*_TEXT_PARTS, *REASONING_KEYS) or not isinstance(text, str):
            raise InputError(
                f"message {number} has a part that is not text: {reprlib.repr(part)}. Convert or drop it with `map`."
            )
        key = "content" if kind in _TEXT_PARTS else "reasoning_content"
        joined[key] = joined.get(key, "") + text
    return joined


def _sharegpt_calls(text: str, number: int) -> list[Any]:
    calls = _parse(text)
    if not isinstance(calls, dict | list):
        raise InputError(f"message {number} is a `function_call`, so it must be JSON with a `name` and `arguments`.")
    return [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]


def _read_call(call: Any, number: int) -> dict[str, Any]:
    """Return a tool call whose arguments are a dictionary. As a text, many templates would quote them twice."""
    function = function_of(call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"message {number} has a tool call without a `name`: {reprlib.repr(call)}.")
    arguments = function.get("arguments") or {}
    parsed = _parse(arguments) if isinstance(arguments, str) else arguments
    return with_arguments(call, parsed if isinstance(parsed, dict) else arguments)


def function_of(call: dict[str, Any]) -> Any:
    """Return the part of a tool call that has its name and arguments."""
    return call.get("function") or call


def with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    """Return a copy of a tool call with other arguments."""
    function = function_of(call) | {"arguments": arguments}
    return call | {"function": function} if call.get("function") else function
