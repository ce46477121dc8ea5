"""Write an export's tokenizer and end-of-generation tokens, and remove secrets from its settings."""

import copy
import json
import logging
from pathlib import Path
from typing import Any

from vbtrain.config.schema import Config
from vbtrain.redaction import scrub
from vbtrain.run.tokenizer import build_tokenizer, end_token_ids

log = logging.getLogger(__name__)

# Tokenizers differ in how they treat digits, runs of spaces, contractions and decomposed accents.
_PROBE_TEXT = "It's 12345 in 2024,  at the cafe\u0301.\n\n    def f(x_1):"


def set_end_tokens(config: Config, model: Any) -> list[int]:
    """Make generation stop at the tokens with which the model has learnt to end. Returns those that are new to it."""
    generation = getattr(model, "generation_config", None)
    if generation is None:
        return []
    learnt = end_token_ids(config)
    before = _as_list(generation.eos_token_id)
    new = [token for token in learnt if token not in before]
    if new:
        ends = list(dict.fromkeys([*learnt, *before]))
        generation.eos_token_id = ends if len(ends) > 1 else ends[0]
        model.config.get_text_config().eos_token_id = learnt[0]
    return new


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())


def write_generation_config(model: Any, folder: Path) -> None:
    generation = getattr(model, "generation_config", None)
    if generation is not None:
        generation.to_json_file(folder / "generation_config.json", use_diff=True)


def write_tokenizer(config: Config, folder: Path) -> bool:
    """Write the run's tokenizer, with its chat template and added tokens. Returns False if the run has none."""
    tokenizer = copy.deepcopy(build_tokenizer(config))
    if tokenizer is None:
        return False
    learnt = end_token_ids(config)
    # Some servers stop only at the tokenizer's end token. But a template that writes it must keep the one it had.
    if learnt and tokenizer.eos_token_id not in learnt and "eos_token" not in str(tokenizer.chat_template):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(learnt[0])
    tokenizer.save_pretrained(folder)
    if not _auto_tokenizer_matches(tokenizer, folder):
        log.warning(
            "For this architecture, transformers' AutoTokenizer does not give the tokens that the model was trained "
            "on. Load the exported tokenizer with PreTrainedTokenizerFast.from_pretrained instead."
        )
    return True


def _auto_tokenizer_matches(tokenizer: Any, folder: Path) -> bool:
    """Return whether AutoTokenizer loads the same tokenizer. For some architectures it insists on their own class."""
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # each class fails in its own way on another's files
        return False
    return bool(loaded.encode(_PROBE_TEXT) == tokenizer.encode(_PROBE_TEXT))


def remove_secrets(config: Config, folder: Path) -> None:
    """Take the config's secrets out of the saved settings. The user's function may have handed them to transformers."""
    config.to_plain()  # this registers the secrets with `scrub`
    for path in folder.glob("*config.json"):
        settings = json.loads(path.read_bytes())
        cleaned = _scrubbed(settings)
        if cleaned != settings:
            path.write_text(json.dumps(cleaned, indent=2) + "\n")


def _scrubbed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _scrubbed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_scrubbed(item) for item in value]
    return scrub(value) if isinstance(value, str) else value
