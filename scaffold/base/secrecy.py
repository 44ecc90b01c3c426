"""Keep passwords and tokens out of the files that a run writes. docs/runs.md says what is detected and what is not."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from scaffold.base.secrecy_patterns import (
    SHORTEST_SECRET,
    Span,
    assigned_secrets,
    formatted_secrets,
    is_secret_value,
    looks_random,
    secret_defaults,
)

MASK = "***"

SECRET_FILE = re.compile(
    r"(?i)\.env(\..*|rc)?|.*\.(env|pem|key)|\.netrc|\.pypirc|id_(rsa|ed25519|ecdsa)|(.*[._-])?(secrets?|credentials)([._-].*)?"
)
# In these files a string needs no quotes. In any other file, an unquoted value is the name of a variable.
FILE_WITH_BARE_STRINGS = re.compile(r"(?i).*\.(ya?ml|(ba|z)?sh|sbatch|slurm|cfg|conf|ini)|.*dockerfile.*|\.?[^.]*")

_known_secrets: set[str] = set()  # These come from this process's config, and may turn up in any message.


def remember_secrets(config: dict[str, Any]) -> list[str]:
    """Make `masked` hide this config's secrets, and the values that it reads from environment variables.

    `config` maps dotted keys to values whose interpolations are not resolved. Return the keys whose values contain a
    secret directly, rather than through an environment variable.
    """
    keys_with_secrets = []
    for key, value in config.items():
        for variable in environment_variables(value):
            text = os.environ.get(variable, "")
            # An existing path is no secret. Unlike Path.exists, os.path.exists accepts any text.
            if not os.path.exists(text):  # noqa: PTH110
                _known_secrets.add(text)
            _known_secrets.update(_texts(text, formatted_secrets(text)))

        secrets = _secrets_in_value(key, value)
        if secrets:
            _known_secrets.update(secrets)
            keys_with_secrets.append(key)
    return keys_with_secrets


def environment_variables(value: Any) -> list[str]:
    """Return the names of the variables that a config value reads through `${oc.env:NAME}`."""
    return re.findall(r"\$\{\s*oc\.env:\s*['\"]?(\w+)", str(value))


def masked(text: str) -> str:
    """Replace every secret in `text` by ***: those given to `remember_secrets`, and those recognized by format."""
    # All secrets are found before any is masked, because a mask would make the rest of a value look like a placeholder.
    spans = _recognized_spans(text)
    for secret in list(_known_secrets):
        if len(secret) >= SHORTEST_SECRET:
            spans += [match.span() for match in re.finditer(re.escape(secret), text)]
    return _mask_spans(text, spans)


def masked_by_format(text: str) -> str:
    """Replace by *** only the secrets that can be recognized by their format, such as a password in a URL."""
    return _mask_spans(text, _recognized_spans(text))


def masked_value(key: str, value: Any) -> Any:
    """Return a copy of the config value at `key` with its secrets masked, also inside lists and dicts."""
    if isinstance(value, dict):
        return {name: masked_value(str(name), item) for name, item in value.items()}
    if isinstance(value, list):
        return [masked_value(key, item) for item in value]
    if not isinstance(value, str):
        return value
    if is_secret_value(key, value):
        return MASK
    return _mask_spans(value, [*_recognized_spans(value), *secret_defaults(key, value)])


def masked_arguments(arguments: list[str]) -> list[str]:
    """Return a command line with its secrets masked, also those in `--password VALUE` and in a sweep's values."""
    result = []
    option = ""  # the previous argument, if it is an option that waits for its value
    for argument in arguments:
        key, _, values = argument.partition("=")
        items = re.split(r"""['",\[\]]""", values)
        if is_secret_value(option, argument):
            result.append(MASK)
        elif any(is_secret_value(key, item) for item in items):
            result.append(f"{key}={MASK}")
        else:
            result.append(masked(argument))
        option = argument if argument.startswith("--") and not values else ""
    return result


def holds_secret(name: str, text: str) -> bool:
    """Return whether a source file or its diff seems to hold a secret, judging by the file's name and its text."""
    file_name = PurePath(name).name
    if SECRET_FILE.fullmatch(file_name) or any(formatted_secrets(text)):
        return True
    needs_quotes = not FILE_WITH_BARE_STRINGS.fullmatch(file_name)
    return any(assigned_secrets(text, needs_quotes=needs_quotes))


def _secrets_in_value(key: str, value: Any) -> list[str]:
    """Return the secrets that the config value at `key` holds as plain text, also inside lists and dicts."""
    secrets = []
    if isinstance(value, dict):
        for name, item in value.items():
            secrets += _secrets_in_value(str(name), item)
    elif isinstance(value, list):
        for item in value:
            secrets += _secrets_in_value(key, item)
    elif isinstance(value, str):
        if is_secret_value(key, value):
            return [value]
        secrets += _texts(value, formatted_secrets(value))
        secrets += _texts(value, secret_defaults(key, value))
        # A string may be a shell command that exports a key. It may also be a prompt about passwords, which is no leak.
        assigned = _texts(value, assigned_secrets(value, needs_quotes=False))
        secrets += filter(looks_random, assigned)
    return secrets


def _recognized_spans(text: str) -> list[Span]:
    return [*formatted_secrets(text), *assigned_secrets(text, needs_quotes=False)]


def _texts(text: str, spans: Iterable[Span]) -> list[str]:
    return [text[start:end] for start, end in spans]


def _mask_spans(text: str, spans: Iterable[Span]) -> str:
    """Return `text` with each span replaced by the mask. Spans that overlap share one mask."""
    pieces = []
    position = 0
    for start, end in sorted(spans):
        if start >= position:
            pieces += [text[position:start], MASK]
        position = max(position, end)
    pieces.append(text[position:])
    return "".join(pieces)
