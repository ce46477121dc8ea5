"""Turn a chat into texts to train on, with the spans that are learnt.

Each answer is rendered as the last message, behind the prompt that the model would get at inference. Its span is what
the template's generation marks enclose, or else what the answer adds to that prompt. A turn whose text begins a later
one is joined to it, so a chat is one sample unless the template rewrites earlier turns.
"""

import bisect
import re
from dataclasses import dataclass, field

from vbtrain.errors import InputError
from vbtrain.tasks.lm.messages import Chat, Message, function_of
from vbtrain.tasks.lm.template import ChatTemplate, Rendering, Span, TemplateRefusal

_ANCHOR = "vbtrainanchor"
_THINK_END = "</think>"
_HIDDEN_THINK_END = "</vbthk>"  # just as long, so that the marks stay where they are
_TAG_OR_WORD = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)


@dataclass(frozen=True)
class MaskedText:
    text: str  # it ends where its last span does
    spans: list[Span]
    marked: bool = False  # the spans are from the template's marks


@dataclass
class Turns:
    texts: list[MaskedText] = field(default_factory=list)
    incomplete: bool = False  # the template leaves out the text, reasoning or tool calls of some answer
    cut: bool = False  # later answers were not rendered, as their prompts are too long


def render_turns(template: ChatTemplate, chat: Chat, longest_prompt: int) -> Turns:
    """Return the texts that together teach each of the chat's answers once. `longest_prompt` is in characters."""
    turns = Turns()
    for index in chat.answers:
        history = chat.messages[:index]
        answer = chat.messages[index]
        try:
            prompt = template.render(chat, history, generation_prompt=True).text
            if len(prompt) > longest_prompt:
                turns.cut = True
                break
            turn = _render_turn(template, chat, history, answer, prompt)
        except TemplateRefusal:
            if any(message["role"] == "user" for message in history):
                raise
            template.render(chat, chat.messages)
            continue  # a greeting, for which this template has no prompt
        learnt = turn.text[turn.spans[0][0] :]
        calls_lost = any(function_of(call)["name"] not in learnt for call in answer.get("tool_calls", ()))
        turns.incomplete |= calls_lost or _loses_text(answer, learnt)
        if not calls_lost or answer["content"].strip():  # or else it would teach an empty answer
            turns.texts = _join(template, turns.texts, turn)
    return turns


def _render_turn(
    template: ChatTemplate, chat: Chat, history: list[Message], answer: Message, prompt: str
) -> MaskedText:
    written = _render_with_reasoning(template, chat, history, answer, prompt)
    if written.text.startswith(prompt):
        start = len(prompt)
    elif found := _align(template, chat, history, answer, prompt, written.text):
        prompt, start = found
    elif written.marks and not written.text[written.marks[-1][1] :].removesuffix(template.text_ending.excess).strip():
        start = written.marks[-1][0]
        prompt = written.text[:start]
    else:
        raise InputError(
            f"cannot tell where the chat template starts message {len(history) + 1}, as it does not continue its own "
            "prompt. Give a `chat_template` that encloses answers in {% generation %} and {% endgeneration %}."
        )
    shift = len(prompt) - start
    text = prompt + written.text[start:]
    spans = [(first + shift, last + shift) for first, last in written.marks if last > start]
    if spans and spans[0][0] < len(prompt):  # marks may take in the answer's header, but no earlier message
        spans[0] = (max(spans[0][0], _generation_prompt_start(template, chat, history, prompt)), spans[0][1])
    marked = bool(spans)
    spans = spans or [(len(prompt), len(prompt))]

    ending = template.call_ending if "tool_calls" in answer else template.text_ending
    end = len(text.removesuffix(ending.excess).rstrip())
    text = text[: max(end, spans[-1][1])] + ending.missing
    if not text[spans[0][0] :].rstrip().endswith(template.stop_tokens):
        text += template.eos_token
    return MaskedText(text, [*spans[:-1], (spans[-1][0], len(text))], marked)


def _render_with_reasoning(
    template: ChatTemplate, chat: Chat, history: list[Message], answer: Message, prompt: str
) -> Rendering:
    """Render an answer as the last message, with its think block.

    Templates such as DeepSeek-R1's are written for prompts alone, and strip the block even from the last answer.
    """
    written = template.render(chat, [*history, answer])
    content = template.dialect.text_of(answer)
    stripped = _THINK_END in content and _THINK_END not in written.text[_shared_length(prompt, written.text) :]
    if not stripped or prompt.rstrip().endswith(_THINK_END):  # in the second case, the prompt turns thinking off
        return written
    disguised = answer | {"content": content.replace(_THINK_END, _HIDDEN_THINK_END), "reasoning_content": ""}
    written = template.render(chat, [*history, disguised])
    return Rendering(written.text.replace(_HIDDEN_THINK_END, _THINK_END), written.marks)


def _align(
    template: ChatTemplate, chat: Chat, history: list[Message], answer: Message, prompt: str, written: str
) -> tuple[str, int] | None:
    """Return the part of `prompt` that the written answer continues, and where in `written` that answer starts.

    The two differ if the prompt begins the answer, as with `<think>`, and the written answer begins otherwise. They
    also differ if the answer changes how the messages before it are written. Return None if it cannot be told.
    """
    cue_length = len(prompt) - _generation_prompt_start(template, chat, history, prompt)
    prompt_end, written_end = prompt, written
    if _shared_length(prompt, written) < len(prompt) - cue_length:
        prompt_end, written_end = _after_last_message(template, chat, history, answer)
    cue_start = len(prompt_end) - cue_length
    shared = _shared_length(prompt_end, written_end)
    if prompt.endswith(prompt_end) and 0 <= cue_start <= shared and prompt_end:
        boundaries = [cue_start, *(match.end() for match in _TAG_OR_WORD.finditer(prompt_end, cue_start))]
        shared = max(boundary for boundary in boundaries if boundary <= shared)
        unused = len(prompt_end) - shared
        answer_text = written_end[shared:]
    else:  # even the end of the last message differs, so the answer starts after the generation prompt
        unused = 0
        answer_text = written_end.partition(prompt[-cue_length:])[2] if cue_length else ""
    if not answer_text or not written.endswith(answer_text):
        return None
    return prompt[: len(prompt) - unused], len(written) - len(answer_text)


def _after_last_message(template: ChatTemplate, chat: Chat, history: list[Message], answer: Message) -> tuple[str, str]:
    """Return what follows the text of the last message before the answer, in the prompt and in the written turn."""
    for index in reversed(range(len(history))):
        anchored = list(history)
        anchored[index] = history[index] | {"content": history[index]["content"] + _ANCHOR}
        prompt = template.render(chat, anchored, generation_prompt=True).text
        written = template.render(chat, [*anchored, answer]).text
        if _ANCHOR in prompt and _ANCHOR in written:
            return prompt.rpartition(_ANCHOR)[2], written.rpartition(_ANCHOR)[2]
    return "", ""


def _generation_prompt_start(template: ChatTemplate, chat: Chat, history: list[Message], prompt: str) -> int:
    return _shared_length(prompt, template.render(chat, history).text)


def _shared_length(first: str, second: str) -> int:
    """Return the length of the longest prefix of both texts."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def _loses_text(answer: Message, learnt: str) -> bool:
    """Return whether the answer's text or reasoning is absent. Templates trim and escape, so one word is compared."""
    for text in (*answer["content"].split(_THINK_END, 1), answer.get("reasoning_content", "")):
        word = re.search(r"\w+", text.replace("<think>", ""), re.ASCII)
        if word and word.group() not in learnt:
            return True
    return False


def _join(template: ChatTemplate, earlier: list[MaskedText], turn: MaskedText) -> list[MaskedText]:
    """Add a turn to the texts so far. It takes over the spans of each text that it begins with."""
    kept = []
    spans = list(turn.spans)
    for each in earlier:
        text = each.text
        if template.eos_only_ends_chat and not turn.text.startswith(text):
            text = text.removesuffix(template.eos_token)
            text = text if each.marked else text.rstrip()
        if turn.text.startswith(text):
            spans += [(start, min(end, len(text))) for start, end in each.spans if start < len(text)]
        else:
            kept.append(each)
    return [*kept, MaskedText(turn.text, sorted(spans), turn.marked)]
