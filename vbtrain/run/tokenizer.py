"""Build the tokenizer that a config names, and find the tokens that the model must learn for it."""

from typing import Any

from vbtrain.config.schema import Config
from vbtrain.tasks.catalog import LANGUAGE_DATA
from vbtrain.tasks.lm.template import ChatTemplate
from vbtrain.tasks.lm.tokenizer import extended_tokenizer, load_tokenizer


def tokenizer_name(config: Config) -> str | None:
    """Return the name of the data's tokenizer, which by default is that of the model."""
    candidates = [_data_arguments(config).get("tokenizer")]
    if config.model.name == "causal-lm":
        candidates += [config.model.args.get("pretrained"), config.model.args.get("config")]
    return next((name for name in candidates if isinstance(name, str)), None)


def build_tokenizer(config: Config) -> Any | None:
    """Return the config's tokenizer with `chat_template` and `add_tokens` applied, or None if it names none.

    All callers share the result, so they must copy it before they change it.
    """
    name = tokenizer_name(config)
    if name is None:
        return None
    arguments = _data_arguments(config)
    return extended_tokenizer(name, arguments.get("chat_template"), arguments.get("add_tokens") or ())


def added_token_ids(config: Config) -> list[int]:
    """Return the ids of `add_tokens`, and of the tokens that a borrowed chat template has added to the tokenizer."""
    name = tokenizer_name(config)
    if name is None:
        return []
    tokenizer: Any = build_tokenizer(config)
    named = tokenizer.convert_tokens_to_ids(list(_data_arguments(config).get("add_tokens") or ()))
    new = tokenizer.added_tokens_decoder.keys() - load_tokenizer(name).added_tokens_decoder.keys()
    return sorted({*named, *new})


def end_token_ids(config: Config) -> list[int]:
    """Return the ids of the tokens with which the learnt answers or documents end, the most usual one first."""
    tokenizer = build_tokenizer(config)
    if tokenizer is None or config.data.name not in LANGUAGE_DATA:
        return []
    if config.data.name == "chat" and tokenizer.chat_template:
        return tokenizer.convert_tokens_to_ids(list(ChatTemplate(tokenizer).stop_tokens))
    return [tokenizer.eos_token_id]


def _data_arguments(config: Config) -> dict[str, Any]:
    return config.data.args if config.data.name in LANGUAGE_DATA else {}
