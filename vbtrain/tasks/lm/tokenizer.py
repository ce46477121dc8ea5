"""Tokenizers, and loading things from the hub with errors that a user can act on."""

import functools
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vbtrain.errors import InputError

BYTES = "bytes"


def require_extra(package: str, what: str) -> None:
    if not importlib.util.find_spec(package):
        raise InputError(f"{what} needs {package}. Install the extra vbtrain[lm].")


@contextmanager
def loading(name: str) -> Iterator[None]:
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
    with loading(name):
        from transformers import AutoTokenizer

        tokenizer = _byte_tokenizer() if name == BYTES else AutoTokenizer.from_pretrained(name)
    if tokenizer.eos_token_id is None or not tokenizer.is_fast:
        raise InputError(f"the tokenizer '{name}' needs a token that ends a text, and a tokenizer.json. Name another.")
    return tokenizer


def _byte_tokenizer() -> Any:
    """A token for each byte, and one that ends a text. Under another name, Qwen's tokenizer would add its own."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")
