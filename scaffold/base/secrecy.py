"""Keeping passwords and tokens out of what a run writes. docs/runs.md says what is caught, and what is not."""

import os
import re
from pathlib import PurePath
from typing import Any

MASK = "***"
SHORTEST_SECRET = 6  # Shorter values, such as "true" or "cuda", would mask ordinary words.

SECRET_WORD = r"(?:secret|passw(?:or)?d|passphrase|(?:api|access|secret|private|account|wandb)[_-]?key|credentials?)"
SECRET_NAME = re.compile(rf"(?i)(?:{SECRET_WORD}|(?P<token>token))$")
SECRET_FILE = re.compile(
    r"(?i)\.env(\..*|rc)?|.*\.(env|pem|key)|\.netrc|\.pypirc|id_(rsa|ed25519|ecdsa)|(.*[._-])?(secrets?|credentials)([._-].*)?"
)
# In each, the first group is the secret.
SECRET_FORMS = [
    re.compile(r"://[^/\s:@'\"]*:(?!\$|\{)([^/\s'\"]+)@"),  # a password in a URL
    re.compile(rf"(?i)[?&;][\w-]*(?:{SECRET_WORD}|token|signature|sig|pwd)=(?!\$|\{{)([^&;\s'\"]+)"),  # in its query
    re.compile(r"\b((?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-|wandb_v1_)(?=[\w-]*[A-Z\d])[\w-]{24,})"),
    re.compile(r"\b((?:AKIA|ASIA)[A-Z\d]{16})\b"),
    re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=]*)"),
]
# Such as `api_key: abc`, `export HF_TOKEN=abc` or `"password": "abc"`.
ASSIGNMENT = re.compile(
    rf"""(?i)(?P<name>{SECRET_WORD}|token)["']?[ \t]*[:=][ \t]*(?P<quote>["']?)(?P<value>[^\s"']+)"""
)

_known: set[str] = set()  # the secrets of this process's config, which may turn up in any message


def remember_secrets(config: dict[str, Any]) -> list[str]:
    """Have `masked` hide a config's secrets, and what it reads from the environment, wherever they appear.

    `config` is by dotted key, as written. Returns the keys that hold a secret themselves.
    """
    holders = []
    for key, value in config.items():
        for variable in environment_variables(value):
            text = os.environ.get(variable, "")
            if not os.path.exists(text):  # noqa: PTH110  # Unlike Path.exists, it takes any text.
                _known.add(text)
            _known.update(_secrets_in(text))
        if own := [value] if _is_secret_value(key, value) else _secrets_in(str(value)):
            _known.update(own)
            holders.append(key)
    return holders


def environment_variables(value: Any) -> list[str]:
    return re.findall(r"\$\{\s*oc\.env:\s*['\"]?(\w+)", str(value))


def masked(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, MASK)
    return masked_by_form(text)


def masked_by_form(text: str) -> str:
    """As `masked`, for the secrets that can be told by their look alone."""
    for form in SECRET_FORMS:
        text = form.sub(lambda match: _with_mask(match, 1), text)
    return ASSIGNMENT.sub(lambda match: _with_mask(match, "value") if _assigns_secret(match) else match[0], text)


def masked_value(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: masked_value(str(name), item) for name, item in value.items()}
    if isinstance(value, list):
        return [masked_value(key, item) for item in value]
    if _is_secret_value(key, value):
        return MASK
    return masked_by_form(value) if isinstance(value, str) else value


def holds_secret(name: str, text: str) -> bool:
    """Whether a source file, or its diff, seems to hold a secret: by the file's name, or by what it assigns."""
    path = PurePath(name)
    if SECRET_FILE.fullmatch(path.name) or _secrets_in(text):
        return True
    needs_quotes = path.suffix not in (".yaml", ".yml", ".sh", ".sbatch", ".cfg", ".ini", "")  # Code assigns variables.
    return any(_assigns_secret(match) for match in ASSIGNMENT.finditer(text) if match["quote"] or not needs_quotes)


def _secrets_in(text: str) -> list[str]:
    return [secret for form in SECRET_FORMS for secret in form.findall(text) if secret != MASK]


def _assigns_secret(match: re.Match[str]) -> bool:
    return _is_secret_value(match["name"], match["value"])


def _is_secret_value(key: str, value: Any) -> bool:
    name = SECRET_NAME.search(key)
    if not (name and isinstance(value, str)) or len(value) < SHORTEST_SECRET or value.startswith(("$", "{", "<", "[")):
        return False
    # Most tokens in this field are a language model's, which are short or have no digit.
    return not name["token"] or (len(value) >= 12 and any(map(str.isdigit, value)))


def _with_mask(match: re.Match[str], group: int | str) -> str:
    return match.string[match.start() : match.start(group)] + MASK + match.string[match.end(group) : match.end()]
