"""Recognise secrets, and keep them out of everything that vbtrain writes or prints.

A secret is replaced by a reference to an environment variable, such as `${VBTRAIN_SECRET_MODEL_ARGS_TOKEN}`. A config
that was saved in this way runs again once the variable is set.
"""

import json
import re
from typing import Any
from urllib.parse import unquote

VARIABLE_PREFIX = "VBTRAIN_SECRET_"

Key = tuple[str | int, ...]

_SECRET_NAME = re.compile(
    r"(^|_)(token|secret|credentials?|auth|authorization|cookie|connection_string|pwd"
    r"|(hf|gh|github|api|access|auth)token|(db|database|sql|pg|mysql|redis|smtp|ftp|proxy|user|admin)_?pass"
    r"|(api|access|secret|private|account|license|wandb|openai|anthropic|aws|hf)_?key)$"
    r"|(password|passwd|passphrase)$"
)
# These name a token of a vocabulary, such as `eos_token`.
_VOCABULARY_NAME = re.compile(
    r"(^|_)(bos|eos|eot|eod|sos|pad|padding|unk|unknown|oov|sep|separator|cls|class|mask|blank|start|end|stop|special"
    r"|image|video|audio|placeholder|initializer|instance|delimiter|prefix|suffix|first|last|target|answer|label"
    r"|yes|no|true|false|positive|negative|think|pooling)_token$"
)
_VOCABULARY_VALUE = re.compile(r"\s*(<.*>|\[.*\])\s*|.?", re.DOTALL)

# In each pattern the group `secret` is the part to hide.
_URL_PASSWORD = re.compile(r"(?<=://)(:|[^\s/:@]+:(?!\d+[/?#]))(?! )(?P<secret>[^\n'\"]+?)@(?=[\w\[$/][^@\s]*(\s|$))")
_URL_TOKEN = re.compile(r"https?://(?P<secret>[^\s/:@]{8,})@")
_DRIVER_PASSWORD = re.compile(r"(?<![\w:])\w+:(?P<secret>\S+)@(tcp|unix)\(")
_ASSIGNMENT = re.compile(r"(?<![\w.-])(?P<name>[\w.-]{1,100}) ?= ?(?P<secret>'[^']+'|\"[^\"]+\"|[^\s&;'\"]+)")
_HEADER = re.compile(r"^(?P<name>[\w.-]{1,100}): ?((Bearer|Basic) )?(?P<secret>\S+)$")
_SIGNED_URL = re.compile(r"[?&](sig|signature|x-amz-signature|x-goog-signature|key)=(?P<secret>[^\s&'\"]+)", re.I)
_KNOWN_FORMAT = re.compile(
    r"(?<![\w/-])(?P<secret>hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|sk-(proj-|ant-)[\w-]{30,}|sk-[A-Za-z0-9]{32,}|xox[abp]-[\w-]{20,})"
)
_SHORTEST_SCRUBBED = 4  # a shorter text would also be found in innocent words

_references: dict[str, str] = {}  # for each secret that this process has seen, the text that is shown in its place


def is_secret_name(name: str) -> bool:
    """Return whether a key or variable of this name holds a secret, as `api_key`, `hfToken` and `HF_TOKEN` do."""
    with_underscores = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", name).lower()
    return bool(_SECRET_NAME.search(with_underscores)) and not _VOCABULARY_NAME.search(with_underscores)


def is_under_secret_key(key: Key) -> bool:
    """Return whether the value at this place in a config is a secret, or lies in a section of secrets."""
    return any(isinstance(name, str) and is_secret_name(name) for name in key)


def hide_secrets(value: Any, key: Key = ()) -> Any:
    """Return a copy of a config, or of its part at `key`, in which references stand for the secrets."""
    if isinstance(value, dict):
        return {name: hide_secrets(item, (*key, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide_secrets(item, (*key, index)) for index, item in enumerate(value)]
    if _is_whole_secret(value, key):
        return remember_secret(str(value), _reference(key))
    return _hide_within(value, key) if isinstance(value, str) else value


def remember_secret(secret: str, reference: str) -> str:
    """Have `scrub` put `reference` in the place of `secret` from now on. Returns the reference."""
    if len(secret.strip("'\"")) >= _SHORTEST_SCRUBBED:
        # An error may show it without its quotes, as `repr` or JSON writes it, or decoded from a URL.
        for form in (secret, secret.strip("'\""), repr(secret)[1:-1], json.dumps(secret)[1:-1], unquote(secret)):
            _references[form] = reference
    return reference


def scrub(text: str) -> str:
    """Return a message without its secrets. An error from the user's code may quote the arguments that it was given."""
    for secret in sorted(_references, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", _references[secret], text)
    for pattern in (_URL_PASSWORD, _SIGNED_URL, _KNOWN_FORMAT):
        text = pattern.sub(lambda match: _replace_secret(match, "***"), text)
    return text


def _is_whole_secret(value: Any, key: Key) -> bool:
    """Return whether the entire value at `key` is a secret, as opposed to a text that contains one."""
    if isinstance(value, bool) or not is_under_secret_key(key):
        return False
    names_a_token = str(key[-1]).lower().endswith("token")
    if isinstance(value, int):  # a numeric password, as opposed to a token's id or a timeout among the credentials
        return is_secret_name(str(key[-1])) and not names_a_token
    if not isinstance(value, str) or not value or _has_reference(value):
        return False
    return not (names_a_token and _VOCABULARY_VALUE.fullmatch(value))


def _hide_within(text: str, key: Key) -> str:
    """Hide the secrets that are part of a longer text, such as the password in a URL."""
    count = 0

    def hide(match: re.Match[str]) -> str:
        nonlocal count
        name = match.groupdict().get("name")
        if _has_reference(match["secret"]) or (name and not _is_whole_secret(match["secret"], (name,))):
            return match[0]
        count += 1
        reference = _reference(key if count == 1 else (*key, count))
        return _replace_secret(match, remember_secret(match["secret"], reference))

    for pattern in (_URL_PASSWORD, _URL_TOKEN, _DRIVER_PASSWORD, _SIGNED_URL, _ASSIGNMENT, _HEADER, _KNOWN_FORMAT):
        text = pattern.sub(hide, text)
    return text


def _replace_secret(match: re.Match[str], replacement: str) -> str:
    if _has_reference(match["secret"]):
        return match[0]
    before = match.string[match.start() : match.start("secret")]
    after = match.string[match.end("secret") : match.end()]
    return before + replacement + after


def _has_reference(text: str) -> bool:
    return bool(re.search(r"(?<!\$)\$\{[A-Za-z_]\w*\}", text))


def _reference(key: Key) -> str:
    name = re.sub(r"[^A-Z0-9]+", "_", "_".join(map(str, key)).upper())
    return f"${{{VARIABLE_PREFIX}{name}}}"
