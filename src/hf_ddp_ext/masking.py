"""Keeping tokens and passwords out of what is printed or stored.

A secret is known by its name, as in `--hub_token VALUE`, by its form, as in a URL, or because this process was given it
under such a name.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

MASK = "***"

_ENDINGS = r"token|api[_-]?key|access[_-]?key|secret[_-]?key|secret|password|passwd"
_NAME = re.compile(rf"(.*[_.-])?({_ENDINGS})", re.IGNORECASE)
# A tokenizer's tokens, such as pad_token, are settings that a repeated command needs.
_VOCABULARY_NAME = re.compile(
    r"(.*[_.-])?(pad|padding|bos|eos|eot|eod|unk|sep|cls|mask|start|end|stop|special|image|video|audio|placeholder"
    r"|initializer|separator|delimiter|prefix|suffix|prompt|response|answer|think|turn|blank|new|max|min)[_-]token",
    re.IGNORECASE,
)
_NO_SECRET = re.compile(r"true|false|yes|no|none|null|.{0,2}|<.*>|\[.*\]", re.IGNORECASE)
# In each of these, the group is the secret.
_FORMS = (
    re.compile(r"\b(hf_[A-Za-z0-9]{20,}|hf_(?:oauth|jwt)_[\w.-]{20,})"),
    re.compile(r"\bBearer ([\w.~+/=-]{8,})"),
    re.compile(r"://[^\s:/]*:(?!\d+/)([^\s'\"]+)@"),
)
_NAMED_VALUE = re.compile(
    rf"""(?<![\w-])(?P<name>[\w-]*(?:{_ENDINGS}))
    (?: = | ['"]?[:=,]\ ?(?=['"]) | (?P<space>\ ) )
    ['"]?(?=(?P<value>[^\s'"&,;)]+))""",
    re.IGNORECASE | re.VERBOSE,
)
# A shorter secret is masked only beside its name, since it may well be an ordinary word.
_SHORTEST = 8

_known: set[str] = set()


def is_secret(name: str, value: object) -> bool:
    """Tell whether the value of a flag, an argument or an environment variable is a credential."""
    if not isinstance(value, str) or not _NAME.fullmatch(name):
        return False
    return not (_VOCABULARY_NAME.fullmatch(name) or _NO_SECRET.fullmatch(value))


def remember(values: Mapping[str, object]) -> None:
    """Note the secrets among named values, so that `mask` finds them in any text."""
    _known.update(_secrets_among(values.items()))


def remember_command(words: Sequence[str]) -> None:
    _known.update(_secrets_among(_flags(words)))


def mask(text: str) -> str:
    """Return a message or a traceback without its secrets."""
    text = _mask_forms_and_known(text)
    for found in reversed(list(_NAMED_VALUE.finditer(text))):
        name = found["name"]
        value = found["value"]
        is_prose = found["space"] and (not name.startswith("--") or value.startswith("-"))
        if is_secret(name, value) and not is_prose:
            text = text[: found.start("value")] + MASK + text[found.end("value") :]
    return text


def mask_value(name: str, value: str) -> str:
    """Return the value of a flag, an argument or an attribute as it may be printed or stored."""
    return MASK if is_secret(name, value) else mask(value)


def mask_command(words: Sequence[str]) -> list[str]:
    """Return a command's words without their secrets."""
    pairs = zip(words, _flags(words), strict=True)
    return [word.removesuffix(value) + mask_value(name, value) for word, (name, value) in pairs]


def _flags(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield, for each word, the value in it and the name of the flag that this belongs to."""
    flag = ""
    for word in words:
        if joined := re.fullmatch(r"([\w.+-]+)=(.+)", word, re.DOTALL):
            yield joined[1], joined[2]
        else:
            yield ("" if word.startswith("--") else flag), word
        flag = word if word.startswith("-") and not joined else ""


def _secrets_among(named: Iterable[tuple[str, object]]) -> set[str]:
    return {str(value) for name, value in named if is_secret(name, value) and len(str(value)) >= _SHORTEST}


def _mask_forms_and_known(text: str) -> str:
    variables = [(name, os.environ.get(name)) for name in os.environ]
    given = _known | _secrets_among([*variables, *_flags([str(word) for word in sys.argv])])
    for secret in sorted(given, key=len, reverse=True):
        text = text.replace(secret, MASK)
    for form in _FORMS:
        text = form.sub(lambda found: found[0].replace(found[1], MASK), text)
    return text
