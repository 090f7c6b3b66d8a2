"""Decodes the files that people write by hand, and parses the small TOML and JSON ones."""

from __future__ import annotations

import io
import json
import os
import re
import stat
import sys
from typing import IO, Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MIB = 1 << 20
_MOST_KEY_PARTS = 32
# The parser's time and memory grow with the square of a dotted key's parts.
_LONG_KEY = re.compile(
    r"""(?:\.[ \t]*(?:[\w-]+|"(?:\\.|[^"\\\n])*"|'[^'\n]*')[ \t]*)""" + f"{{{_MOST_KEY_PARTS}}}"
)


def read_toml(path: str) -> dict[str, Any]:
    """Parses a TOML file of at most 1 MiB. Whatever goes wrong is a ValueError."""
    text = _read(path, limit_mib=1)
    found = _LONG_KEY.search(text)
    if found:
        line = text.count("\n", 0, found.start()) + 1
        raise ValueError(f"a key in line {line} has more than {_MOST_KEY_PARTS} dotted parts")
    try:
        return tomllib.loads(text + "\n")  # So that a fault in the last line has its number.
    except RecursionError:
        raise ValueError("not valid TOML: values are nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"not valid TOML: {_quoted(str(error), text)}") from None


def read_json(path: str, limit_mib: int) -> Any:
    """Parses a JSON file. Whatever goes wrong is a ValueError."""
    text = _read(path, limit_mib)
    if not text.strip():
        raise ValueError("the file is empty")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("not valid JSON: values are nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"not valid JSON: {_quoted(str(error), text)}") from None


def _read(path: str, limit_mib: int) -> str:
    """The file's text, from UTF-8, UTF-16 or UTF-32, with any line ends."""
    try:
        # Checked before opening: opening a pipe would wait for a writer.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError("not a regular file")
        with open(path, "rb") as file:
            data = file.read(limit_mib * _MIB + 1)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    if len(data) > limit_mib * _MIB:
        raise ValueError(f"larger than {limit_mib} MiB, the most that such a file may be")
    return decoded(io.BytesIO(data), data[:4]).read()


def decoded(file: Any, start: bytes) -> IO[str]:
    """A binary file, which has these first four bytes, as UTF-8, UTF-16 or UTF-32.

    A comment in a legacy encoding such as GBK need not stop the job. Its bytes are kept as
    surrogates, so that `check_decoded` can refuse a value that has any.
    """
    return io.TextIOWrapper(file, json.detect_encoding(start), "surrogateescape")


def check_decoded(what: str, value: Any) -> None:
    """Refuses a value from a file if it has bytes that are not of the file's encoding."""
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise ValueError(f"{what} has bytes that are not UTF-8; save the file as UTF-8") from None


def _quoted(message: str, text: str) -> str:
    """Adds the line that `message` names, escaped, so that a look-alike letter or quote shows."""
    found = re.search(r"line (\d+)", message)
    lines = text.split("\n")
    if not found or not 1 <= int(found[1]) <= len(lines):
        return message
    return f"{message}: {lines[int(found[1]) - 1].strip(' ')[:100]!a}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An object's members; `json` alone would keep the last of a repeated key in silence."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} appears twice in one object")
        members[key] = value
    return members


def as_integer(value: Any) -> Any:
    """The integer that a string of digits spells; anything else as it is, for a check to refuse."""
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?[0-9]{1,20}\s*", value):
        return int(value.strip())
    return value
