"""Render chats with a tokenizer's template, and find out how that template wants messages and ends answers.

Templates follow no standard. So each is tried once on small chats whose texts are placeholders, which no template
writes by itself and which can therefore be found in its output.
"""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from vbtrain.errors import InputError
from vbtrain.tasks.lm.messages import REASONING_KEYS, Chat, Message, function_of, with_arguments

Span = tuple[int, int]  # of characters; the end is excluded

_MARKS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_TAG = re.compile(r"<[^<>\s]+>")
_QUESTION, _ANSWER, _FOLLOW_UP, _THOUGHT, _TOOL = (f"vbtrainplaceholder{letter}" for letter in "abcde")
_TOOL_SCHEMA = {
    "type": "function",
    "function": {
        "name": _TOOL,
        "description": "Looks up.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "What."}}},
    },
}


class TemplateRefusal(InputError):
    """The template raised an error for some messages."""

    def __init__(self, reason: object) -> None:
        super().__init__(f"the chat template refuses these messages: {reason}")
        self.reason = reason


class Rendering(NamedTuple):
    text: str
    marks: list[Span]  # what the template wrote between {% generation %} and {% endgeneration %}


@dataclass(frozen=True)
class Dialect:
    """The form in which a template must be given messages, if it is to write all that they hold."""

    parts: bool = False  # content is a list of parts, and not a text
    arguments_as_json: bool = False  # a tool call's arguments are a text, and not a dictionary
    null_content: bool = False  # beside tool calls, no text is None, and not ""
    think_tags: bool = False  # reasoning is part of the content, and has no key of its own

    def with_think_block(self, answer: Message) -> Message:
        """Return an answer whose reasoning is in its content, if the template has no key for it."""
        reasoning = answer.get("reasoning_content")
        hides_calls = self.null_content and "tool_calls" in answer
        if not reasoning or not self.think_tags or hides_calls or "</think>" in answer["content"]:
            return answer
        return answer | {"content": f"<think>\n{reasoning}\n</think>\n\n{answer['content']}"}

    def convert(self, message: Message) -> Message:
        """Return a copy of a message in this form."""
        message = dict(message)
        if reasoning := message.get("reasoning_content"):
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
        if self.arguments_as_json and "tool_calls" in message:
            message["tool_calls"] = [_with_json_arguments(call) for call in message["tool_calls"]]
        if self.null_content and "tool_calls" in message and not message["content"]:
            message["content"] = None
        elif self.parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = function_of(call)["arguments"]
    return call if isinstance(arguments, str) else with_arguments(call, json.dumps(arguments, ensure_ascii=False))


@dataclass(frozen=True)
class Ending:
    """How a template ends an answer that is the last message."""

    mark: str = ""  # what it writes after the answer's text, such as "<|im_end|>"
    excess: str = ""  # what it writes after that, which the model does not generate
    missing: str = ""  # the stop token, where the template leaves it to the next message to write


class ChatTemplate:
    """A tokenizer's chat template, with what has been found out about it."""

    def __init__(self, tokenizer: Any) -> None:
        self.eos_token: str = tokenizer.eos_token
        self._tokenizer = tokenizer
        self._special_tokens = tokenizer.special_tokens_map
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._added_token = re.compile("|".join(map(re.escape, added)))
        self.dialect = Dialect()
        self._opening: list[Message] = []  # the messages before the answer in a trial chat
        self._find_content_form()
        self._find_reasoning_form()
        self.text_ending = self._find_text_ending()
        self.call_ending = self._find_call_ending()
        self.earlier_mark = self._find_earlier_mark()
        self.stop_tokens = self._find_stop_tokens()

    def render(self, chat: Chat, messages: Sequence[Message], generation_prompt: bool = False) -> Rendering:
        """Render `messages` with the chat's tools. This is `apply_chat_template`, but it also returns the marks."""
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            source = self._tokenizer.get_chat_template(None, chat.tools)
            marked = not generation_prompt and bool(_MARKS.search(source))
            texts, marks = render_jinja_template(
                conversations=[[self.dialect.convert(message) for message in messages]],
                tools=chat.tools,
                chat_template=source,
                return_assistant_tokens_mask=marked,
                add_generation_prompt=generation_prompt,
                **self._special_tokens | chat.template_arguments,
            )
        except Exception as error:  # the template is a program of the model's makers
            raise TemplateRefusal(error) from None
        return Rendering(texts[0], marks[0] if marked else [])

    def _trial(self, *messages: Message, generation_prompt: bool = False) -> str:
        """Return what the template writes after the question of a trial chat, or "" if it refuses the chat."""
        tools = [_TOOL_SCHEMA] if any("tool_calls" in message for message in messages) else None
        try:
            rendering = self.render(Chat([], [], tools, {}), [*self._opening, *messages], generation_prompt)
        except TemplateRefusal as refusal:
            self._refusal = f" It says: {str(refusal.reason).rstrip('.')}."
            return ""
        return rendering.text.rpartition(_QUESTION)[2]

    def _find_content_form(self) -> None:
        self._refusal = ""
        question = {"role": "user", "content": _QUESTION}
        openings = ([question], [{"role": "system", "content": "Be brief."}, question])
        for opening, parts in itertools.product(openings, (False, True)):
            self._opening = opening
            self.dialect = Dialect(parts=parts)
            if _ANSWER in self._trial(_answer()):
                return
        raise InputError(
            f"the chat template does not write the answer to a plain question.{self._refusal} "
            "Correct it, or name another as `chat_template`."
        )

    def _find_reasoning_form(self) -> None:
        has_key = _THOUGHT in self._trial(_answer(reasoning_content=_THOUGHT))
        source = str(self._tokenizer.chat_template)
        knows_tags = "think>" in source and not any(key in source for key in ("reasoning_content", ".thinking"))
        self.dialect = replace(self.dialect, think_tags=knows_tags and not has_key)

    def _find_text_ending(self) -> Ending:
        tail = self._trial(_answer()).rpartition(_ANSWER)[2]
        if not tail.strip():
            follow_up = {"role": "user", "content": _FOLLOW_UP}
            return self._ending_in_next_message(_answer(), follow_up)
        ends = [match.end() for match in self._added_token.finditer(tail)]
        cue = self._trial(generation_prompt=True)
        always_prompts = bool(cue.strip()) and tail.endswith(cue)  # then the tail opens another answer
        if always_prompts:
            ends = ends[:1] or [match.end() for match in _TAG.finditer(tail)][:1]
        end = ends[-1] if ends else len(tail.rstrip())
        return Ending(tail[:end], tail[end:])

    def _find_call_ending(self) -> Ending:
        """Return how the template ends a tool call, and set the dialect to the form in which it writes one."""
        plain = self.dialect
        for as_json, null_content in itertools.product((False, True), repeat=2):
            self.dialect = replace(plain, arguments_as_json=as_json, null_content=null_content)
            if _TOOL in self._trial(_calls(1)):
                break
        else:
            self.dialect = plain
            return self.text_ending
        if self.text_ending.missing:
            result = {"role": "tool", "name": _TOOL, "tool_call_id": "call00000", "content": _FOLLOW_UP}
            return self._ending_in_next_message(_calls(1), result)
        written = self._trial(_calls(2)) or self._trial(_calls(1))
        written = written.removesuffix(self.text_ending.excess).rstrip()
        last = self._last_token(written)
        # A token that also closes the first of two calls cannot be one at which to stop.
        stops = bool(last) and written.partition(_TOOL)[2].count(last) == 1
        return Ending(last if stops else "", self.text_ending.excess)

    def _ending_in_next_message(self, answer: Message, following: Message) -> Ending:
        """Return the ending for templates such as GLM's, where the token that opens the next message ends an answer."""
        after = self._trial(answer, following).rpartition(_ANSWER)[2].partition(_FOLLOW_UP)[0]
        after = after.removeprefix(self._trial(answer).rpartition(_ANSWER)[2].rstrip())
        opener = self._added_token.match(after, len(after) - len(after.lstrip()))
        return Ending(missing=after[: opener.end()] if opener else "")

    def _last_token(self, text: str) -> str:
        """Return the added token with which a text ends, or ""."""
        matches = list(self._added_token.finditer(text))
        return matches[-1].group() if matches and matches[-1].end() == len(text) else ""

    def _find_stop_tokens(self) -> tuple[str, ...]:
        """Return the tokens with which learnt answers end, the most usual one first."""
        text_end = self.text_ending.mark + self.text_ending.missing
        found = [
            self._last_token(self.earlier_mark),
            self._last_token(text_end) or self.eos_token,
            self._last_token(self.call_ending.mark + self.call_ending.missing),
        ]
        return tuple(dict.fromkeys(filter(None, found)))

    def _find_earlier_mark(self) -> str:
        """Return the mark that ends every answer, if the end token follows it only in the last, as in Phi-3."""
        mark = self.text_ending.mark.removesuffix(self.eos_token).rstrip()
        earlier = self._trial(_answer(), {"role": "user", "content": _FOLLOW_UP}).rpartition(_ANSWER)[2]
        return mark if earlier.startswith(mark) and self.eos_token not in earlier.partition(_FOLLOW_UP)[0] else ""


def _answer(**fields: Any) -> Message:
    return {"role": "assistant", "content": _ANSWER, **fields}


def _calls(count: int) -> Message:
    function = {"name": _TOOL, "arguments": {"key": _ANSWER}}
    calls = [{"type": "function", "id": f"call0000{number}", "function": function} for number in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}
