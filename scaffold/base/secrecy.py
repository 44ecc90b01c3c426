"""Keep passwords and tokens out of the files that a run writes. docs/runs.md says what is detected and what is not."""

import os
import re
from pathlib import PurePath
from typing import Any

MASK = "***"
SHORTEST_SECRET = 6  # Masking shorter values, such as "true" or "cuda", would hide ordinary words.
SHORTEST_ACCESS_TOKEN = 12

SECRET_WORD = r"(?:secret|passw(?:or)?d|passphrase|(?:api|access|secret|private|account|wandb)[_-]?key|credentials?)"
SECRET_NAME = re.compile(rf"(?i)(?:{SECRET_WORD}|(?P<token>token))$")
SECRET_FILE = re.compile(
    r"(?i)\.env(\..*|rc)?|.*\.(env|pem|key)|\.netrc|\.pypirc|id_(rsa|ed25519|ecdsa)|(.*[._-])?(secrets?|credentials)([._-].*)?"
)
# These patterns recognize a secret by its format alone. In each one, the first group is the secret.
SECRET_FORMS = [
    # a password in a URL
    re.compile(r"://[^/\s:@'\"]*:(?!\$|\{)([^/\s'\"]+)@"),
    # a secret in a URL's query string
    re.compile(rf"(?i)[?&;][\w-]*(?:{SECRET_WORD}|token|signature|sig|pwd)=(?!\$|\{{)([^&;\s'\"]+)"),
    # an access token with a well-known prefix
    re.compile(r"\b((?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-|wandb_v1_)(?=[\w-]*[A-Z\d])[\w-]{24,})"),
    # an AWS access key
    re.compile(r"\b((?:AKIA|ASIA)[A-Z\d]{16})\b"),
    # a private key
    re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=]*)"),
]
# This pattern matches assignments such as `api_key: abc`, `export HF_TOKEN=abc` and `"password": "abc"`.
ASSIGNMENT = re.compile(
    rf"""(?i)(?P<name>{SECRET_WORD}|token)["']?[ \t]*[:=][ \t]*(?P<quote>["']?)(?P<value>[^\s"']+)"""
)
# In these files a string needs no quotes. In any other file, an unquoted value is the name of a variable.
SUFFIXES_WITH_BARE_STRINGS = (".yaml", ".yml", ".sh", ".sbatch", ".cfg", ".ini", "")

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
            _known_secrets.update(_secrets_in(text))

        secrets = _secrets_in(str(value))
        if _is_secret_value(key, value):
            secrets = [value]
        if secrets:
            _known_secrets.update(secrets)
            keys_with_secrets.append(key)
    return keys_with_secrets


def environment_variables(value: Any) -> list[str]:
    """Return the names of the variables that a config value reads through `${oc.env:NAME}`."""
    return re.findall(r"\$\{\s*oc\.env:\s*['\"]?(\w+)", str(value))


def masked(text: str) -> str:
    """Replace every secret in `text` by ***: those given to `remember_secrets`, and those recognized by format."""
    # The longest go first, since one secret may contain another.
    for secret in sorted(_known_secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, MASK)
    return masked_by_format(text)


def masked_by_format(text: str) -> str:
    """Replace by *** only the secrets that can be recognized by their format, such as a password in a URL."""
    for form in SECRET_FORMS:
        text = form.sub(_mask_group, text)
    return ASSIGNMENT.sub(_mask_assignment, text)


def masked_value(key: str, value: Any) -> Any:
    """Return a copy of the config value at `key` with its secrets masked, also inside lists and dicts."""
    if isinstance(value, dict):
        return {name: masked_value(str(name), item) for name, item in value.items()}
    if isinstance(value, list):
        return [masked_value(key, item) for item in value]
    if _is_secret_value(key, value):
        return MASK
    if isinstance(value, str):
        return masked_by_format(value)
    return value


def holds_secret(name: str, text: str) -> bool:
    """Return whether a source file or its diff seems to hold a secret, judging by the file's name and its text."""
    path = PurePath(name)
    if SECRET_FILE.fullmatch(path.name) or _secrets_in(text):
        return True
    for match in ASSIGNMENT.finditer(text):
        is_string = match["quote"] or path.suffix in SUFFIXES_WITH_BARE_STRINGS
        if is_string and _assigns_secret(match):
            return True
    return False


def _secrets_in(text: str) -> list[str]:
    """Return the secrets in `text` that are recognized by their format and are not masked yet."""
    secrets = []
    for form in SECRET_FORMS:
        for secret in form.findall(text):
            if secret != MASK:
                secrets.append(secret)
    return secrets


def _assigns_secret(assignment: re.Match[str]) -> bool:
    return _is_secret_value(assignment["name"], assignment["value"])


def _is_secret_value(key: str, value: Any) -> bool:
    """Return whether `key` is named like a secret, such as `api_key`, and `value` could be a real one."""
    name_match = SECRET_NAME.search(key)
    if not name_match or not isinstance(value, str):
        return False
    is_placeholder = value.startswith(("$", "{", "<", "["))
    if is_placeholder or len(value) < SHORTEST_SECRET:
        return False
    if name_match["token"]:
        # In machine learning, most "tokens" belong to a language model, and those are short or have no digit.
        has_digit = any(map(str.isdigit, value))
        return has_digit and len(value) >= SHORTEST_ACCESS_TOKEN
    return True


def _mask_assignment(assignment: re.Match[str]) -> str:
    if _assigns_secret(assignment):
        return _mask_group(assignment, "value")
    return assignment[0]


def _mask_group(match: re.Match[str], group: int | str = 1) -> str:
    """Return the matched text with one of its groups replaced by the mask."""
    before = match.string[match.start() : match.start(group)]
    after = match.string[match.end(group) : match.end()]
    return before + MASK + after
