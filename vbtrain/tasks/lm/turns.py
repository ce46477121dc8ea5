"""Turn a chat into texts to train on, with the spans that are learnt.

Each answer is rendered as the last message, behind the prompt that the model would get at inference. Its span is what
the template's generation marks enclose, or else what the answer adds to that prompt. A turn whose text begins a later
one is joined to it, so a chat is one sample unless the template rewrites earlier turns.
"""

import bisect
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from vbtrain.errors import InputError
from vbtrain.tasks.lm.messages import ROLES, Chat, Message, function_of
from vbtrain.tasks.lm.template import ChatTemplate, Rendering, Span, TemplateRefusal

_ANCHOR = "vbtrainanchor"
_THINK_END = "</think>"
_HIDDEN_THINK_END = "</vbthk>"  # just as long, so that the marks stay where they are
_OPEN_THINK_BLOCK = re.compile(r"(<think>|<\|channel>thought)\s*\Z")
_TAG_OR_WORD = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)


@dataclass(frozen=True)
class MaskedText:
    text: str  # it ends where its last span does
    spans: list[Span]
    marked: bool = False  # the spans are from the template's marks


@dataclass
class Turns:
    texts: list[MaskedText] = field(default_factory=list)
    incomplete: bool = False  # the template leaves out a message, or an answer's text, reasoning or tool calls
    cut: bool = False  # later answers were not rendered, as their prompts are too long


def render_turns(template: ChatTemplate, chat: Chat, too_long: Callable[[str], bool]) -> Turns:
    """Return the texts that together teach each of the chat's answers once, up to a prompt that is `too_long`."""
    turns = Turns()
    for index in chat.answers:
        try:
            turn = _Turn(template, chat, index)
            if too_long(turn.prompt):
                turns.cut = True
                break
            masked = turn.masked_text()
        except TemplateRefusal:
            if any(message["role"] == "user" for message in chat.messages[:index]):
                raise
            template.render(chat, chat.messages)  # raises if the template refuses the whole chat too
            continue  # a greeting, for which this template has no prompt
        answer = chat.messages[index]
        learnt = masked.text[masked.spans[0][0] :]
        calls_written = [function_of(call)["name"] in learnt for call in answer.get("tool_calls", ())]
        turns.incomplete |= not all(calls_written) or _loses_text(answer, learnt)
        emptied = calls_written and not any(calls_written) and not answer["content"].strip()
        if not emptied:  # or else it would teach the model to say nothing
            turns.texts = _join(template, turns.texts, masked)
    if turns.texts and not turns.cut:
        turns.incomplete |= _loses_context(chat, turns.texts[-1].text)
    return turns


def _loses_context(chat: Chat, text: str) -> bool:
    """Return whether the template has left out a message before the last answer. Refuse an unknown role that it has."""
    lost = False
    for number, message in enumerate(chat.messages[: chat.answers[-1]], 1):
        if message["role"] == "assistant" or not _loses_text(message, text):
            continue
        if message["role"] not in ROLES:
            raise InputError(
                f"the chat template leaves out message {number}, whose role is {message['role']!r}. "
                f"The usual roles are {', '.join(ROLES)}. Rename it with `map`."
            )
        lost = True
    return lost


class _Turn:
    """One answer of a chat, and the prompt that the model would get for it."""

    def __init__(self, template: ChatTemplate, chat: Chat, index: int) -> None:
        self._template = template
        self._render = functools.partial(template.render, chat)
        self._history = chat.messages[:index]
        self._answer = template.dialect.with_think_block(chat.messages[index])
        self.prompt = self._render(self._history, generation_prompt=True).text

    @functools.cached_property
    def _cue_start(self) -> int:
        """Where the generation prompt starts in the prompt."""
        return shared_length(self.prompt, self._render(self._history).text)

    def masked_text(self) -> MaskedText:
        """Return the prompt and the answer through its stop token."""
        template = self._template
        written = self._write()
        prompt, start = self._split(written)
        text = prompt + written.text[start:]
        shift = len(prompt) - start
        spans = [(first + shift, last + shift) for first, last in written.marks if last > start]
        if spans and spans[0][0] < len(prompt):  # marks may take in the answer's header, but no earlier message
            spans[0] = (max(spans[0][0], min(self._cue_start, len(prompt))), spans[0][1])
        marked = bool(spans)
        spans = spans or [(len(prompt), len(prompt))]

        ending = template.call_ending if "tool_calls" in self._answer else template.text_ending
        end = len(text.removesuffix(ending.excess).rstrip())
        text = text[: max(end, spans[-1][1])] + ending.missing
        if not text[spans[0][0] :].rstrip().endswith(template.stop_tokens):
            text += template.stop_tokens[0]
        return MaskedText(text, [*spans[:-1], (spans[-1][0], len(text))], marked)

    def _write(self) -> Rendering:
        """Render the answer as the last message, with its think block.

        Templates such as DeepSeek-R1's are written for prompts alone, and strip the block even from the last answer.
        """
        written = self._render([*self._history, self._answer])
        content = self._answer["content"]
        thinking_is_off = self.prompt.rstrip().endswith(_THINK_END)
        if _THINK_END not in content or thinking_is_off:
            return written
        if _THINK_END in written.text[shared_length(self.prompt, written.text) :]:
            return written
        disguised = self._answer | {"content": content.replace(_THINK_END, _HIDDEN_THINK_END)}
        written = self._render([*self._history, disguised])
        return Rendering(written.text.replace(_HIDDEN_THINK_END, _THINK_END), written.marks)

    def _split(self, written: Rendering) -> tuple[str, int]:
        """Return the part of the prompt that the answer continues, and where the answer starts in `written`."""
        if written.text.startswith(self.prompt):
            return self.prompt, len(self.prompt)
        if found := self._split_at_cue(written.text):
            return found
        if start := self._start_of_content(written.text):
            return self.prompt, start
        if own_marks := written.marks[len(self._render(self._history).marks) :]:
            return written.text[: own_marks[0][0]], own_marks[0][0]
        raise InputError(
            f"cannot tell where the chat template starts message {len(self._history) + 1}, as it does not continue its "
            "own prompt. Give a `chat_template` that encloses answers in {% generation %} and {% endgeneration %}."
        )

    def _split_at_cue(self, written: str) -> tuple[str, int] | None:
        """Find the answer behind as much of the generation prompt as the written turn has.

        The prompt may begin the answer, as with `<think>`, while the written answer begins otherwise. The answer may
        also change how the messages before it are written, so then only what follows their text is compared.
        """
        cue = self.prompt[self._cue_start :]
        prompt_end, written_end = self.prompt, written
        if shared_length(self.prompt, written) < self._cue_start:
            prompt_end, written_end = self._after_last_message()
        before_cue = prompt_end.removesuffix(cue)
        if prompt_end and self.prompt.endswith(prompt_end) and written_end.startswith(before_cue):
            used = _continued_part(cue, written_end[len(before_cue) :])
            answer = written_end[len(before_cue) + len(used) :]
        else:  # even the end of the last message differs
            used = cue
            answer = written_end.partition(cue)[2] if cue else ""
        if not answer or not written.endswith(answer):
            return None
        return self.prompt[: self._cue_start] + used, len(written) - len(answer)

    def _after_last_message(self) -> tuple[str, str]:
        """Return what follows the text of the last message before the answer, in the prompt and in the written turn."""
        for index in reversed(range(len(self._history))):
            anchored = list(self._history)
            anchored[index] = anchored[index] | {"content": anchored[index]["content"] + _ANCHOR}
            prompt = self._render(anchored, generation_prompt=True).text
            written = self._render([*anchored, self._answer]).text
            if _ANCHOR in prompt and _ANCHOR in written:
                return prompt.rpartition(_ANCHOR)[2], written.rpartition(_ANCHOR)[2]
        return "", ""

    def _start_of_content(self, written: str) -> int | None:
        """Return where the template would write another answer's text, if all before that is the same."""
        other = self._render([*self._history, {"role": "assistant", "content": _ANCHOR}]).text
        start = other.find(_ANCHOR)
        return start if start > 0 and written.startswith(other[:start]) else None


def _continued_part(cue: str, written: str) -> str:
    """Return the whole tags and words of a generation prompt with which the written turn begins."""
    shared = shared_length(cue, written)
    if shared == len(cue):
        return cue
    boundary = max((match.end() for match in _TAG_OR_WORD.finditer(cue) if match.end() <= shared), default=0)
    return _OPEN_THINK_BLOCK.sub("", cue[:boundary])  # a block that the answer writes in its own way is learnt whole


def shared_length(first: str, second: str) -> int:
    """Return the length of the longest prefix of both texts."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def _loses_text(message: Message, written: str) -> bool:
    """Return whether a message's text or reasoning is absent. Templates trim and escape, so one word is compared."""
    for text in (*message["content"].split(_THINK_END, 1), message.get("reasoning_content", "")):
        words = re.findall(r"\w+", text[:200].replace("<think>", ""))
        if max(words, key=len, default="") not in written:
            return True
    return False


def _join(template: ChatTemplate, earlier: list[MaskedText], turn: MaskedText) -> list[MaskedText]:
    """Add a turn to the texts so far. It takes over the spans of each text that it begins with."""
    kept = []
    spans = list(turn.spans)
    for each in earlier:
        text = each.text
        unclosed = text.removesuffix(template.eos_token)
        if (
            template.earlier_mark
            and unclosed.rstrip().endswith(template.earlier_mark)
            and not turn.text.startswith(text)
        ):
            text = unclosed if each.marked else unclosed.rstrip()
        if turn.text.startswith(text):
            spans += [(start, min(end, len(text))) for start, end in each.spans if start < len(text)]
        else:
            kept.append(each)
    return [*kept, MaskedText(turn.text, sorted(spans), turn.marked)]
