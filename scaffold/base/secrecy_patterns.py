"""Recognize passwords, keys and tokens: by their format, or by the name that they are assigned to.

A false alarm keeps a file out of a run's record, or rejects a config, so ordinary machine learning code must not match.
The patterns run on files of up to 1 MiB at every launch. To keep them linear in time, a repetition is bounded, or is
possessive (`++`) and unable to run past the place where the pattern's next match could start.
"""

import re
from collections.abc import Iterator

Span = tuple[int, int]  # the start and the end of a secret in a text

SHORTEST_SECRET = 6  # Shorter values, such as "true" or "cuda", are ordinary words.
SHORTEST_RANDOM_KEY = 12
LONGEST_NAME = 80

# Names. Each pattern describes the end of a name, such as that of `WANDB_API_KEY` or `data.password`.

PASSWORD_WORD = r"passw(?:or)?d|passphrase"
KEY_OWNER = r"api|access|secret|private|account|wandb|openai|anthropic|azure|comet|kaggle"
SECRET_WORD = rf"(?:{PASSWORD_WORD}|secret|token|credentials?|(?:{KEY_OWNER})[_-]?key)"
SECRET_NAME = re.compile(rf"(?i){SECRET_WORD}$")
# These names mean nothing but a secret. The others may also name a word, a column or a file, so their values must look
# random to count.
CERTAIN_NAME = re.compile(
    rf"(?i)(?:{PASSWORD_WORD}|(?:api|secret[_-]?access)[_-]?key|(?:api|app|client)[_-]?secret"
    r"|(?:api|auth|access|hf|hub|github)[_-]?token)$"
)
# These are the tokens of a vocabulary, and the record ids of datasets such as nuScenes.
DATA_TOKEN_NAME = re.compile(
    r"(?i)(?<![a-z])(?:bos|eos|eot|pad|unk|sep|cls|mask|start|end|stop|special|image|placeholder|sample|scene|instance)"
    r"[_-]?token$"
)

# Values.

PLACEHOLDER = re.compile(
    r"""(?ix)
    ^(?:[$<{\[]|%[s(]|%\w+%$|\+[\w.]+\+$)  # a variable or a template
    | \$\{ | \{\w*+\} | \.\.\. | … | \*\*\* | \?\?\? | xxxx | [_-]xxx$ | ^0+$
    | your | change[_-]?me | replace[_-]?me | placeholder | redacted | dummy | [_ -]here$
    | ^(?:none|null|false|true|empty|default|unused|disabled|required|optional|string|example|not[_ -][a-z]+)$
    """
)
# A value such as `WANDB_API_KEY` or `db-password` says where a secret is kept.
NAME_OF_SECRET = re.compile(rf"(?i)(?:[a-z]++\d{{0,2}}[_. -]){{0,8}}{SECRET_WORD}(?:[_. -][a-z]++\d{{0,2}}){{0,8}}")
LOCATION = re.compile(
    r"(?i)^(?:~?/|\.\.?/|[a-z]:[\\/]|[a-z\d+]{2,20}://)|\.(?:json|ya?ml|toml|txt|pem|key|env|cfg|ini|pt)$"
)
BASE64 = re.compile(r"[A-Za-z\d+/]{32,}+=*")
WORD = re.compile(r"[A-Za-z\d]+")
INNER_CAPITAL = re.compile(r"[a-z][A-Z]")
LETTER_BESIDE_DIGIT = re.compile(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])")

# Pieces of syntax.

QUOTE = r"""(?:\\{0,3}["'])"""  # A notebook is JSON, so its quotes are escaped.
SPACE = r"[ \t]{0,80}+"
# White space that may span lines, also those of a diff or of a notebook's cell.
GAP = r"""(?:[ \t\r]|\n[+-]?|\\n",\r?\n[+-]?[ ]{0,20}+"){0,200}+"""

# Formats. In each pattern, the first group is the secret. Every match contains one of the texts that are listed with
# it, in lower case. Looking for those first is many times faster.

CERTAIN_FORMATS = {
    # a password in a URL, which is neither a port nor the tag of a container image
    re.compile(r"""://[^/\s:@'"]*+:(?!\d++[?#])([^/\s'"]+)@(?!sha256:)"""): ("://",),
    # a secret in a URL's query string
    re.compile(rf"""(?i)[?&;][\w-]{{0,80}}?(?:{SECRET_WORD}|signature|sig|pwd)=([^&;\s'"\\]{{6,}}+)"""): (
        "password=", "passwd=", "passphrase=", "secret=", "token=", "credential", "key=", "signature=", "sig=", "pwd=",
    ),
    # an access token of Hugging Face or GitHub
    re.compile(r"\b((?:hf|gh[pousr])_(?=[a-z]*+[A-Z\d])[A-Za-z\d]{24,}+)"): (
        "hf_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_",
    ),
    # an AWS access key
    re.compile(r"\b((?:AKIA|ASIA)[A-Z\d]{16})\b"): ("akia", "asia"),
    # a private key
    re.compile(r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\w\s+/=\\]*+)"): ("-----begin",),
}  # fmt: skip
# Ordinary names and words fit these formats too, so a match must look random to count.
LIKELY_FORMATS = {
    # an access token with a well-known prefix
    re.compile(r"\b((?:github_pat_|glpat-|sk-|xox[abp]-|wandb_v1_|AIza)[\w-]{20,}+)"): (
        "github_pat_", "glpat-", "sk-", "xox", "wandb_v1_", "aiza",
    ),
    # an HTTP header
    re.compile(r"\bBearer ([\w.+/=-]++)"): ("bearer ",),
    # a call of `wandb.login`, or the command `wandb login`
    re.compile(rf"login\((?:[^()]{{0,200}}?\bkey{SPACE}=)?{GAP}{QUOTE}([\w-]++)"): ("login(",),
    re.compile(rf"wandb login(?: --[\w-]{{1,20}}+){{0,3}} {QUOTE}?([\w-]++)"): ("wandb login",),
}  # fmt: skip

# Assignments. The comments show what comes between a name and its value.

FALLBACK = r"\$\{(?:oc\.env:[ ]?\w{1,80}+,[ ]?|\w{1,80}+:[-=])"  # the start of ${oc.env:NAME,value} or ${NAME:-value}
ASSIGNMENT = re.compile(
    rf"""(?ix)
    (?P<word>{SECRET_WORD}) (?![\w-]) {QUOTE}?
    (?:
        ,?{GAP} {QUOTE}?value{QUOTE}?: {SPACE}                                  # value:     in a list of variables
      | ,[^()]{{0,120}}? \bdefault{SPACE}={SPACE} (?={QUOTE})                   # , default= in argparse
      | \){SPACE} or {SPACE} (?={QUOTE})                                        # ) or       after os.getenv
      | (?:
            :[\w.| ]{{1,40}}+ (?:\[[^\]\n]{{0,60}}+\])? {SPACE}= (?={SPACE}(?:{QUOTE}|\w*+\())  # : str =
          | \[?\]? {SPACE} (?: [:?]?=(?!=) | :- | (?P<colon>:)(?![:?+]) )       # = or ] = or : or :-
        )
        {SPACE}
        (?:
            (?:os\.getenv|os\.environ\.get)\( {GAP}{QUOTE}\w{{1,80}}+{QUOTE}, {GAP}
          | (?:SecretStr|Field)?\( {GAP} (?:default=)? (?={QUOTE})
          | {QUOTE}?{FALLBACK}
          | [>|]-?(?=\r?\n) {GAP}
        )?
      | (?P<loose> ,{GAP} | [ \t]{SPACE} )                                      # a comma or a space
    )
    (?:
        [bfr]?{QUOTE}{{1,3}} (?P<quoted>[^\s"'\\,)\]][^"'\\\r\n]*+)
      | (?P<bare>[^\s"'`\\,;()\[\]{{}}!*&#=][^\s"'`\\;()\[\]{{}}]*+) (?P<bracket>[(\[{{])?
    )
    """
)
# After one of these, a comma or a space assigns a value. Elsewhere it may just separate two names.
SETTER = re.compile(
    rf"(?:(?:env|setdefault|\.get)\({GAP}{QUOTE}|(?:\bENV|%env|%set_env|\bsetenv|#define) {SPACE}|oc\.env: ?)\Z"
)
LAST_NAME = re.compile(r"(?<![\w-])[\w-]++\Z")
ENVIRONMENT_DEFAULT = re.compile(r"""\$\{\s*+oc\.env:\s*+['"]?(\w++)['"]?\s*+,\s*+['"]?([^'"{}]++)['"]?\s*+\}""")
KEY_CHARACTERS = re.compile(r"[\w+/=-]{20,}")
NEXT_SWEPT_VALUE = re.compile(r"""["'],["']([^\s"']++)(?!["'][:=])""")  # as in api_key='first','second'
NEXT_WORD = re.compile(r" [A-Za-z]")


def is_secret_value(name: str, value: str) -> bool:
    """Return whether `name` is that of a secret, such as `api_key`, and `value` could be a real one."""
    name = name[-LONGEST_NAME:]
    if not SECRET_NAME.search(name) or DATA_TOKEN_NAME.search(name):
        return False
    if len(value) < SHORTEST_SECRET or _is_placeholder(value) or _is_location(value):
        return False
    if " " in value:  # Only a password can be several words.
        return re.search(rf"(?i)(?:{PASSWORD_WORD})$", name) is not None
    return CERTAIN_NAME.search(name) is not None or looks_random(value)


def looks_random(value: str) -> bool:
    """Return whether `value` looks like a generated key, rather than a name such as `resnet50_layer4`."""
    if len(value) < SHORTEST_RANDOM_KEY:
        return False
    for word in WORD.findall(value):
        alternations = len(LETTER_BESIDE_DIGIT.findall(word))
        inner_capitals = len(INNER_CAPITAL.findall(word))
        if len(word) >= 8 and alternations >= 4:
            return True
        if len(word) >= 12 and alternations >= 1:
            return True
        if len(word) >= 20 and inner_capitals >= len(word) / 6:  # The words of a class name are longer than that.
            return True
    return False


def formatted_secrets(text: str) -> Iterator[Span]:
    """Yield the secrets that their format gives away, such as a password in a URL."""
    lower_case = text.lower()
    for pattern, clues in (CERTAIN_FORMATS | LIKELY_FORMATS).items():
        if not any(clue in lower_case for clue in clues):
            continue
        for match in pattern.finditer(text):
            if _is_placeholder(match[1]):
                continue
            if pattern in CERTAIN_FORMATS or looks_random(match[1]):
                yield match.span(1)


def assigned_secrets(text: str, *, needs_quotes: bool) -> Iterator[Span]:
    """Yield the literal values that `text` gives to names such as `api_key`.

    Set `needs_quotes` for a language like Python, in which a value without quotes is the name of a variable.
    """
    position = 0
    for word_start in _starts_of_secret_words(text):
        match = ASSIGNMENT.match(text, word_start) if word_start >= position else None
        if match is None:
            continue
        start, end = match.span("quoted" if match["quoted"] else "bare")
        end = start + len(text[start:end].rstrip(",} "))
        if _assigns_secret(match, text[start:end], needs_quotes):
            yield start, end
            while item := NEXT_SWEPT_VALUE.match(text, end):
                start, end = item.span(1)
                yield start, end
            position = end
        else:
            # The value may end with the next name, as in `token=token,api_key="..."`.
            position = max(start, end - LONGEST_NAME)


def secret_defaults(key: str, value: str) -> Iterator[Span]:
    """Yield the secrets that the config value at `key` holds as defaults, as in `${oc.env:NAME,default}`."""
    end_of_text = len(value.rstrip("}"))  # Defaults may be nested.
    for match in ENVIRONMENT_DEFAULT.finditer(value):
        variable, default = match[1], match[2].rstrip()
        if variable == "KEY":
            variable = "API_KEY"
        is_whole_value = value.startswith("${oc.env:") and match.end() > end_of_text
        if is_secret_value(variable, default) or (is_whole_value and is_secret_value(key, default)):
            yield match.start(2), match.start(2) + len(default)


def _starts_of_secret_words(text: str) -> list[int]:
    """Return where SECRET_WORD may match, in order. Searching for plain texts is many times faster than the pattern."""
    lower_case = text.encode("ascii", errors="replace").lower()  # This keeps each character's position.
    words = ["passw", "passphrase", "secret", "token", "credential"]
    if b"key" in lower_case:
        words += KEY_OWNER.split("|")
    starts = set()
    for word in map(str.encode, words):
        start = lower_case.find(word)
        while start >= 0:
            starts.add(start)
            start = lower_case.find(word, start + 1)
    return sorted(starts)


def _assigns_secret(match: re.Match[str], value: str, needs_quotes: bool) -> bool:
    """Return whether a match of ASSIGNMENT is a literal secret, rather than code, prose or a list of names."""
    if len(value) < SHORTEST_SECRET or match["bracket"]:  # A bracket follows a function or a container.
        return False
    text = match.string
    name_end = match.end("word")
    before = text[max(0, name_end - 2 * LONGEST_NAME) : name_end]
    name = LAST_NAME.findall(before)[0]
    if not is_secret_value(name, value):
        return False

    if match["loose"] and not SETTER.search(before.removesuffix(name)) and not looks_random(value):
        return False
    if match["quoted"]:
        return True
    if needs_quotes:
        # Comments, notebook magics and shell commands have no quotes. No variable is named like a generated key.
        alternations = len(LETTER_BESIDE_DIGIT.findall(value)) + len(INNER_CAPITAL.findall(value))
        return KEY_CHARACTERS.fullmatch(value) is not None and alternations >= 5 and looks_random(value)
    is_sentence = match["colon"] and value.isalpha() and NEXT_WORD.match(text, match.end())
    return not is_sentence


def _is_placeholder(value: str) -> bool:
    if PLACEHOLDER.search(value):
        return True
    return NAME_OF_SECRET.fullmatch(value) is not None


def _is_location(value: str) -> bool:
    """Return whether `value` is a path or a URL. A key in base64 may also start with a slash."""
    if BASE64.fullmatch(value) and looks_random(value):
        return False
    return LOCATION.search(value) is not None
