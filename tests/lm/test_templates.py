"""Chat masks under every template that trl ships, against transformers' own mask and against what must always hold."""

import re

import pytest

from tests.support.chats import (
    ANSWER_WORDS,
    ASK,
    CHATS,
    STOPS,
    SYSTEM,
    TEMPLATES,
    TOOLS,
    assistant,
    call,
    encode,
    encoder_for,
    marked,
    runs,
    source_of,
    tokenizer_for,
    user,
)
from vbtrain import InputError
from vbtrain.tasks.lm.template import ChatTemplate

QUICK = [
    *("deepseek_r1_distill", "deepseekv3", "gemma4_v10", "glm4moe", "gptoss", "gptoss_training", "idefics3", "laguna"),
    *("llama3_1_v2", "nemotron_3_nano", "phi3", "phi3_training", "qwen3", "qwen3_5_think", "qwen3_training", "smollm2"),
]


def theirs(tokenizer, messages, tools, **options):
    """Return what transformers makes of a chat, or None if the template refuses it."""
    if "<end_of_utterance>" in tokenizer.chat_template or "<<SYS>>" in tokenizer.chat_template:  # vision models
        messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    try:
        return tokenizer.apply_chat_template(messages, tools, **options)
    except Exception:
        return None


def their_last_answer(tokenizer, messages, tools, source):
    """Return the last stretch that transformers' mask has, with the text before it, if the template has marks."""
    if not re.search(r"{%-? *generation", source):
        return None
    made = theirs(tokenizer, messages, tools, chat_template=source, return_assistant_tokens_mask=True)
    return made and runs(tokenizer, made["input_ids"], made["assistant_masks"])[-1]


def check_chat(name, encoder, messages, compared):
    """`compared` gets an entry for each answer that the template's twin writes in the same way."""
    tokenizer = encoder.tokenizer
    tools = TOOLS if any("tool_calls" in message for message in messages) else None
    try:
        samples, notes = encode(encoder, messages, tools=tools)
    except InputError as error:
        assert theirs(tokenizer, messages, tools, tokenize=False) is None, error
        return
    learnt = [run for ids, mask in samples for run in runs(tokenizer, ids, mask)]
    all_learnt = "\0".join(text for _, text in learnt)
    assert "secret" not in all_learnt
    assert all(text.rstrip().endswith(STOPS) for _, text in learnt), learnt
    for ids, mask in samples:
        last = ids[max(place for place in range(len(ids)) if mask[place] and tokenizer.decode(ids[place]).strip())]
        assert tokenizer.decode(last) in encoder.template.stop_tokens or tokenizer.decode(last) == "<eos>"

    answers = [n for n, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight", 1)]
    for number in answers:
        check_answer(name, tokenizer, messages[: number + 1], tools, learnt, notes, compared)
    assert len(learnt) <= len(answers) or name.startswith(("gemma4", "diffusion_gemma")), learnt

    if re.search(r"{%-? *generation", source_of(name)) and len(samples) == 1 and "weight" not in str(messages):
        whole = theirs(tokenizer, messages[: answers[-1] + 1], tools, return_assistant_tokens_mask=True)
        ids, mask = samples[0]
        if whole and whole["input_ids"][: len(ids)] == ids and not notes["incomplete"]:
            assert runs(tokenizer, ids, mask) == runs(tokenizer, whole["input_ids"], whole["assistant_masks"])


def check_answer(name, tokenizer, messages, tools, learnt, notes, compared):
    """Check the last of `messages`."""
    answer = messages[-1]
    their = their_last_answer(tokenizer, messages, tools, source_of(name))
    written = their[1] if their else theirs(tokenizer, messages, tools, tokenize=False) or ""
    all_learnt = "\0".join(text for _, text in learnt)
    words = ANSWER_WORDS.findall(str(answer))
    for word in words:
        if word in written or not notes["incomplete"]:
            assert all_learnt.count(word) == 1, (word, learnt)
    word = re.findall("Alpha|Beta|Gamma|Yes|No|city_tool_a", str(answer))[0]
    own = [(before, text) for before, text in learnt if word in text]
    if not own:
        assert notes["incomplete"] and word not in written
        return
    ((before, text),) = own

    # The answer follows the prompt that the model gets at inference, up to a think block that the prompt begins.
    prompt = theirs(tokenizer, messages[:-1], tools, tokenize=False, add_generation_prompt=True)
    if prompt and "secret" in prompt and ("city_tool" in prompt or "city_tool" not in before):
        opened = re.sub(r"(<think>|<\|channel>thought)?\s*(</think>|<channel\|>)?\s*$", "", prompt)
        assert (before + text).startswith(opened), (prompt, before, text)
        assert len(before) <= len(prompt) or their

    if their and "".join(their) == before + text and ANSWER_WORDS.findall(their[1]) == ANSWER_WORDS.findall(text):
        assert (before, text) == their
    twin = f"{name}_training"
    if (
        their or twin not in TEMPLATES or (name == "diffusion_gemma" and tools)
    ):  # its twin skips a header that is no cue
        return
    their = their_last_answer(tokenizer, messages, tools, source_of(twin))
    same_text = their and "".join(their).rstrip() == (before + text).rstrip()
    if same_text and set(ANSWER_WORDS.findall(their[1])) == set(words):
        assert text.strip() == their[1].strip(), (before, text, their)
        compared.append(word)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in TEMPLATES]
)
def test_every_answer_and_nothing_else_is_learnt(name):
    encoder = encoder_for(tokenizer_for(source_of(name)))
    compared = []
    for title, messages in CHATS.items():
        try:
            check_chat(name, encoder, messages, compared)
        except AssertionError as error:
            error.add_note(f"in the chat '{title}'")
            raise
    has_twin = f"{name}_training" in TEMPLATES and not name.startswith("olmo3_instruct")  # whose twins end otherwise
    assert compared or not has_twin or re.search(r"{%-? *generation", source_of(name))


def under(name, messages, **row):
    """Return the marked samples from the first question on, without the template's preamble."""
    texts = marked(encoder_for(tokenizer_for(source_of(name))), messages, **row)
    return [text[text.index(messages[0]["content"]) :] for text in texts]


TWO_TURNS = [user("Is 7 prime? Yes"), assistant("Yes"), user("And 8?"), assistant("No")]


def test_the_answer_is_learnt_where_the_question_has_its_text():
    bar, end = "\uff5c", STOPS[-1]
    assert under("deepseek_r1_distill", TWO_TURNS[:2]) == [f"Is 7 prime? Yes<{bar}Assistant{bar}>«Yes{end}»"]
    assert under("nemotron_3_nano", TWO_TURNS[:2]) == [
        "Is 7 prime? Yes<|im_end|>\n<|im_start|>assistant\n«<think></think>Yes<|im_end|>»"
    ]


def test_reasoning_that_the_template_strips_from_the_last_answer_is_learnt():
    for answer in (assistant("<think>\nOdd.\n</think>\n\nYes"), assistant("Yes", thinking="Odd.")):
        (text,) = under("deepseek_r1_distill", [user("Is 7 prime?"), answer])
        assert text.endswith(f"<think>\n«Odd.\n</think>\n\nYes{STOPS[-1]}»")


def test_every_answer_ends_with_the_token_at_which_generation_stops():
    assert under("phi3", TWO_TURNS) == [
        "Is 7 prime? Yes<|end|>\n<|assistant|>\n«Yes<|end|>»\n"
        "<|user|>\nAnd 8?<|end|>\n<|assistant|>\n«No<|end|>\n<eos>»"
    ]
    first = "Is 7 prime? Yes<|end|><|start|>assistant"
    assert under("gptoss", TWO_TURNS) == [
        f"{first}«<|channel|>final<|message|>Yes<|return|>»",
        f"{first}<|channel|>final<|message|>Yes<|end|><|start|>user<|message|>And 8?<|end|><|start|>assistant"
        "«<|channel|>final<|message|>No<|return|>»",
    ]
    stops = {name: ChatTemplate(tokenizer_for(source_of(name))).stop_tokens for name in ("phi3", "gptoss", "glm4moe")}
    assert stops == {
        "phi3": ("<|end|>", "<eos>"),
        "gptoss": ("<|return|>", "<|call|>"),
        "glm4moe": ("<|user|>", "<|observation|>"),
    }


def test_arguments_as_a_json_text_and_as_a_dictionary_give_the_same_tokens():
    as_text = call("tool_a") | {"function": {"name": "tool_a", "arguments": '{"city":"city_tool_a"}'}}
    for name in ("qwen2_5", "deepseekv3", "qwen3_coder"):
        chats = [[ASK, assistant(None, tool_calls=[each])] for each in (as_text, call("tool_a"))]
        first, second = (under(name, chat, tools=TOOLS) for chat in chats)
        assert first == second and "city_tool_a" in first[0].partition("«")[2] and "\\" not in first[0]


def test_a_row_passes_arguments_to_the_template():
    (text,) = under("qwen3", TWO_TURNS[:2], chat_template_kwargs={"enable_thinking": False})
    assert text.endswith("<think>\n\n</think>\n\n«Yes<|im_end|>»")


def test_a_greeting_before_the_first_question_is_no_fault():
    chat = [SYSTEM, assistant("Hello."), ASK, assistant("Alpha.")]
    assert under("qwen3_5_think", chat)[-1].endswith("Alpha.<|im_end|>»")


def test_a_call_that_the_template_cannot_write_does_not_teach_an_empty_answer():
    encoder = encoder_for(tokenizer_for(source_of("smollm2")))
    (text,) = marked(encoder, CHATS["call"])
    assert re.findall("«(.*?)»", text) == ["Beta.<|im_end|>"] and encode(encoder, CHATS["call"])[1]["incomplete"] == 1


def test_a_message_that_the_template_leaves_out_does_not_pass_in_silence():
    encoder = encoder_for(tokenizer_for(source_of("qwen2_5")))
    assert encode(encoder, [{"role": "developer", "content": "Be brief."}, *CHATS["single"]])[1]["incomplete"] == 1
    assert encode(encoder, [ASK | {"role": "Human:"}, assistant("Alpha one.")]) == encode(encoder, CHATS["single"])
    with pytest.raises(InputError, match="leaves out message 1, whose role is 'customer'"):
        encode(encoder, [ASK | {"role": "customer"}, assistant("Alpha.")])


def test_a_generation_prompt_that_is_always_written_is_not_learnt_even_if_its_tags_are_no_tokens():
    (text,) = marked(encoder_for(tokenizer_for(source_of("llama3_1_v2"), tags=[])), CHATS["single"])
    assert text.endswith("«Alpha one.<|eot_id|><eos>»")


def test_a_long_chat_is_rendered_only_as_far_as_it_can_be_learnt(monkeypatch):
    encoder = encoder_for(tokenizer_for(source_of("qwen3")), context=128)
    rendered = []
    render = encoder.template.render
    monkeypatch.setattr(
        encoder.template, "render", lambda *given, **options: rendered.append(1) or render(*given, **options)
    )
    samples, notes = encode(encoder, [ASK, assistant("Alpha.")] * 5000)
    assert len(samples) == 3 and notes["cut"] == 1 and len(rendered) < 100


def own(turn, prompt="A:", tags=("<end>",)):
    source = f"{{% for m in messages %}}{turn}{{% endfor %}}{{{{ '{prompt}' if add_generation_prompt }}}}"
    return encoder_for(tokenizer_for(source, list(tags)))


ROLE = "{{ m.role[0] | upper }}:"
SHORT = [user("q"), assistant("a"), user("r"), assistant("b")]


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (ROLE + "{{ m.content }}\n", ["U:q\nA:«a<eos>»", "U:q\nA:a\nU:r\nA:«b<eos>»"]),
        (ROLE + "{{ m.content }}<no_token>", ["U:q<no_token>A:«a<no_token>»U:r<no_token>A:«b<no_token><eos>»"]),
        (ROLE + "{{ m.content }}<end>--", ["U:q<end>--A:«a<end>»--U:r<end>--A:«b<end>»"]),
        (
            ROLE + "{% if m.role == 'user' %}{{ m.content }}{% else %}"
            "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<end>",
            ["U:q<end>A:«a<end>»U:r<end>A:«b<end>»"],
        ),
        (
            "{% generation %}" + ROLE + "{{ m.content }}<end>{% endgeneration %}",
            ["U:q<end>«A:a<end>»U:r<end>«A:b<end>»"],
        ),
        (
            ROLE + "{{ m.content }}{{ '!' if loop.last and m.role == 'user' }}<end>",
            ["U:q!<end>A:«a<end>»", "U:q<end>A:a<end>U:r!<end>A:«b<end>»"],
        ),
    ],
    ids=["no end mark", "no token", "separator", "marks miss the end", "marks on all", "last question differs"],
)
def test_a_template_of_the_users_own(turn, expected):
    assert marked(own(turn), SHORT) == expected


def test_what_cannot_be_told_is_refused():
    with pytest.raises(InputError, match=r"does not write the answer.*`chat_template`"):
        own("{{ m.value }}")
    with pytest.raises(InputError, match="It says: unexpected"):
        own("{{ m.content }")
    with pytest.raises(InputError, match=r"the chat: cannot tell where .* message 2.*generation"):
        marked(own("{{ m.content | length }}{{ m.content }}{{ loop.length }}<end>"), SHORT)
    with pytest.raises(InputError, match="the chat: the chat template refuses these messages: System role"):
        under("gemma", CHATS["system"])
