"""The chat templates that trl ships, chats of every kind, and a way to see what is learnt of them."""

import functools
import importlib.util
import itertools
import re
from pathlib import Path

from vbtrain.tasks.lm.encode import LEARNT, Encoder
from vbtrain.tasks.lm.records import Record
from vbtrain.tasks.lm.template import ChatTemplate
from vbtrain.tasks.lm.tokenizer import load_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
TAG = re.compile(r"<[^<>\s'\"{}]+>|\[/?[A-Z_]+\]")
# What the makers' generation configs stop at. The tokenizers here call their end token <eos>.
STOPS = (
    *("<eos>", "</s>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<|eot|>", "<|return|>", "<|call|>", "<end_of_turn>"),
    *("<turn|>", "<|tool_response>", "<|user|>", "<|observation|>", "<|END_OF_TURN_TOKEN|>", "<end_of_utterance>"),
    *("</assistant>", "<|content_model_end_sampling|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Looks up.",
            "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}},
        },
    }
    for name in ("tool_a", "tool_b")
]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(name):
    return {"type": "function", "id": f"id_{name}", "function": {"name": name, "arguments": {"city": f"city_{name}"}}}


def result(name):
    return {"role": "tool", "name": name, "tool_call_id": f"id_{name}", "content": f"secret of {name[-1]}"}


SYSTEM = {"role": "system", "content": "A secret rule."}
ASK, AGAIN = user("A secret question?"), user("Another secret?")
CHATS = {
    "single": [ASK, assistant("Alpha one.")],
    "system": [SYSTEM, ASK, assistant("Alpha."), AGAIN, assistant("Beta.")],
    "three turns": [ASK, assistant("Alpha."), AGAIN, assistant("Beta."), AGAIN, assistant("Gamma."), AGAIN],
    "answer in the question": [user("Yes or secret? Yes"), assistant("Yes"), user("No secret? No"), assistant("No")],
    "answer like a tag": [ASK, assistant("<thin Alpha")],
    "weight": [ASK, assistant("A secret mistake.", weight=0), AGAIN, assistant("Beta.", weight=1)],
    "think blocks": [
        *(ASK, assistant("<think>\nPonder.\n</think>\n\nAlpha.")),
        *(AGAIN, assistant("<think>\nMuse.\n</think>\n\nBeta.")),
    ],
    "reasoning": [
        *(ASK, assistant("Alpha.", reasoning_content="Ponder.")),
        *(AGAIN, assistant("Beta.", reasoning_content="Muse.")),
    ],
    "call": [ASK, assistant("", tool_calls=[call("tool_a")]), result("tool_a"), assistant("Beta.")],
    "text and call": [
        *(SYSTEM, ASK, assistant("Alpha.", tool_calls=[call("tool_a")]), result("tool_a"), assistant("Beta.")),
        *(AGAIN, assistant("Gamma.")),
    ],
    "reasoning and call": [
        *(ASK, assistant("", reasoning_content="Ponder.", tool_calls=[call("tool_a")]), result("tool_a")),
        assistant("Beta.", reasoning_content="Muse."),
    ],
    "two calls": [
        *(ASK, assistant("", tool_calls=[call("tool_a"), call("tool_b")]), result("tool_a"), result("tool_b")),
        assistant("Beta."),
    ],
}
ANSWER_WORDS = re.compile("Alpha|Beta|Gamma|Ponder|Muse|city_tool_.")


def tokenizer_for(source, tags=None):
    """A token for each byte, and one for each of the template's tags."""
    tokenizer = load_tokenizer.__wrapped__("bytes")
    tokenizer.add_special_tokens({"bos_token": "<bos>", "eos_token": "<eos>"})
    tokenizer.add_tokens(sorted({*TAG.findall(source), *STOPS}) if tags is None else tags)
    tokenizer.chat_template = source
    return tokenizer


@functools.cache
def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def encoder_for(tokenizer, context=100_000):
    return Encoder(tokenizer, context, False, None, ChatTemplate(tokenizer))


def encode(encoder, messages, **row):
    """Return the ids and the mask of each sample, and the encoder's notes."""
    samples, notes = encoder([Record("the chat", "row", {"messages": messages, **row}, 0)])
    return [(ids.tolist(), (flags == LEARNT).tolist()) for ((ids, flags),) in samples], notes.counts


def runs(tokenizer, ids, mask):
    """Return each stretch of learnt text, with all the text before it."""
    found = []
    for learnt, group in itertools.groupby(range(len(ids)), lambda place: mask[place]):
        places = list(group)
        if learnt:
            found.append((tokenizer.decode(ids[: places[0]]), tokenizer.decode(ids[places[0] : places[-1] + 1])))
    return found


def marked(encoder, messages, **row):
    """Return the samples as texts in which «» enclose what is learnt."""
    texts = []
    for ids, mask in encode(encoder, messages, **row)[0]:
        groups = itertools.groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
        parts = [(learnt, encoder.tokenizer.decode([token for token, _ in group])) for learnt, group in groups]
        texts.append("".join(f"«{text}»" if learnt else text for learnt, text in parts))
    return texts
