"""Tokenizers, and loading things from the hub with errors that a user can act on."""

import copy
import functools
import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vbtrain.errors import InputError
from vbtrain.files import read_text

BYTES = "bytes"
_MAX_TEMPLATE_BYTES = 1 << 20


def require_extra(package: str, what: str) -> None:
    """Raise an error that names the extra to install, if `package` is missing."""
    if not importlib.util.find_spec(package):
        raise InputError(
            f"{what} needs {package}. Install the extra `lm`: run `pip install '.[lm]'` in a clone of vbtrain."
        )


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn an error from loading `name` with transformers into one that a user can act on."""
    require_extra("transformers", f"'{name}'")
    from transformers.utils import logging

    logging.disable_progress_bar()  # every worker would draw its own
    try:
        yield
    except (OSError, ValueError, KeyError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"cannot load '{name}' from a folder or the Hugging Face hub: {cause}") from None


@functools.cache
def load_tokenizer(name: str) -> Any:
    """Return the tokenizer of a hub name, a folder or `bytes`. All callers share it, so they must not change it."""
    with loading(name):
        from transformers import AutoTokenizer

        if name == BYTES:
            return _byte_tokenizer()
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if tokenizer.eos_token_id is None or not tokenizer.is_fast:
        raise InputError(
            f"the tokenizer '{name}' needs an `eos_token` and a tokenizer.json (a fast tokenizer). Name another."
        )
    return tokenizer


def extended_tokenizer(name: str, chat_template: str | None = None, add_tokens: Sequence[str] = ()) -> Any:
    """Return the tokenizer `name` with more tokens, and with the chat template of a file or of another model."""
    if chat_template is None and not add_tokens:
        return load_tokenizer(name)
    if chat_template and ("{%" in chat_template or chat_template.endswith(".json")):
        raise InputError("chat_template: name a file that holds only the Jinja text, or a model's folder or hub name.")
    if chat_template and _names_a_file(chat_template):
        text = read_text(Path(chat_template), "chat template", _MAX_TEMPLATE_BYTES)
        return _extend(name, text, None, tuple(add_tokens))
    return _extend(name, None, chat_template, tuple(add_tokens))


@functools.lru_cache(4)
def _extend(name: str, template_text: str | None, donor_name: str | None, add_tokens: tuple[str, ...]) -> Any:
    """Copy a tokenizer and extend it. A template file is given by its text, so that an edit to it is noticed."""
    from tokenizers import AddedToken

    tokenizer = copy.deepcopy(load_tokenizer(name))
    if template_text is not None:
        tokenizer.chat_template = template_text
    if donor_name is not None:
        donor = load_tokenizer(donor_name)
        if not donor.chat_template:
            raise InputError(f"chat_template: '{donor_name}' has no chat template. Name an instruct model or a file.")
        tokenizer.chat_template = donor.chat_template
        present = tokenizer.get_added_vocab()
        tokenizer.add_tokens([token for token in template_tokens(donor) if token.content not in present])
    present = tokenizer.get_added_vocab()
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in add_tokens if text not in present])
    return tokenizer


def template_tokens(tokenizer: Any) -> list[Any]:
    """Return the tokenizer's added tokens that its chat template spells out, in the order of their ids."""
    templates = tokenizer.chat_template or ""
    source = "".join(templates.values()) if isinstance(templates, dict) else templates
    added = [token for _, token in sorted(tokenizer.added_tokens_decoder.items())]
    return [token for token in added if token.content.strip() and token.content in source]


def _names_a_file(chat_template: str) -> bool:
    path = Path(chat_template)
    return path.is_file() or path.suffix.lower() in (".jinja", ".jinja2", ".j2")


def _byte_tokenizer() -> Any:
    """Build a tokenizer with a token for each byte, and one that ends a text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")
