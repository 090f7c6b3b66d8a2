"""Ids as people write them: in arguments, and in a file with one to a line."""

from __future__ import annotations

import array
import contextlib
import csv
import re
from typing import Iterator, Sequence

import numpy as np

from mxrec.commands import terminal, text_files
from mxrec.config import checks
from mxrec.config.text import check_decoded
from mxrec.io import paths

# pandas writes the integers of a column that has gaps as floats.
_INTEGER = re.compile(r"([+-]?\d{1,40})(\.0+)?")
_ROUNDED = re.compile(r"[+-]?\d+([.,]\d+)?[eE][+-]?\d+")
_SEVERAL = re.compile(r".*[\d\"][,;|.'\s]+[+\"-]?\d.*|.*[,;|\t].*")
_EXACT_FLOATS = 2**53
_MOST_TITLE_LINES = 10
_SEPARATORS = ",;\t"


def parse(text: str) -> int:
    """The id that some text spells. The message of a `ValueError` goes on from the text."""
    match = _INTEGER.fullmatch(text.replace("\N{MINUS SIGN}", "-"))
    if _ROUNDED.fullmatch(text) or (match and match[2] and abs(int(match[1])) >= _EXACT_FLOATS):
        raise ValueError(
            "has been through a float, as in a spreadsheet, and may have lost digits; write the "
            "ids again from their source, as integers or as text"
        )
    if not match:
        raise ValueError("is not an integer; if the ids are strings, pass --strings")
    value = int(match[1])
    if not checks.INT64_MIN <= value <= checks.INT64_MAX:
        signed = f"; if it is unsigned, the table has it as {value - 2**64}" * (0 < value < 2**64)
        raise ValueError(f"does not fit int64{signed}")
    return value


def quoted(text: str) -> str:
    return f'"{text}"' if len(text) <= 60 else f'"{text[:60]}..."'


def hashed(strings: Sequence[str]) -> np.ndarray:
    """The ids that layers give these strings. It needs TensorFlow."""
    from mxrec.runtime.strings import ids_of_strings

    return ids_of_strings(strings)


def of_arguments(texts: Sequence[str], strings: bool) -> list[int]:
    if strings and texts:
        check_decoded("--id", list(texts))
        return hashed(texts).tolist()
    ids = []
    for text in texts:
        try:
            ids.append(parse(text.strip()))
        except ValueError as error:
            raise ValueError(f"the --id {quoted(text)} {error}") from None
    return ids


def read_file(path: str, strings: bool, column: str | None) -> np.ndarray:
    """The ids of a file. A line that may be a mangled id is an error, and is never passed over."""
    path = paths.check("--ids", path)
    with text_files.opened(path) as file:
        lines = text_files.lines_of(file, path)
        if column is None:
            entries = _of_lines(lines, strings, path)
        else:
            table = text_files.TextTable(lines, path, strings)
            (place,) = text_files.choose_columns(table.names, [column], path)
            cells = ((line, row[place].strip()) for line, row in table.rows())
            entries = (entry for entry in cells if entry[1])
        ids = _strings(entries, path) if strings else _integers(entries, path, column is None)
    if not len(ids):
        raise ValueError(f"{path} has no ids; write one to a line")
    return ids


def _of_lines(lines: Iterator[str], strings: bool, path: str) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, without the blanks, quotes and empty cells around its id."""
    for number, line in enumerate(lines, 1):
        text = line.replace("\ufeff", "").strip()  # Files that were joined have a mark each.
        cell = text.strip(_SEPARATORS + " ")
        if len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', ""):
            with contextlib.suppress(csv.Error):
                (cell,) = next(csv.reader([cell]))
            cell = cell if strings else cell.strip()
        elif strings and cell and set(text) & set(_SEPARATORS):
            raise ValueError(
                f"line {number} of {path}, {quoted(text)}, has a separator; if the file is a "
                "table, pass --column NAME, and if that is one id, put it in double quotes"
            )
        if cell:
            yield number, cell


def _strings(entries: Iterator[tuple[int, str]], path: str) -> np.ndarray:
    texts = []
    for number, text in entries:
        check_decoded(f"line {number} of {path}", text)
        texts.append(text)
    return hashed(texts) if texts else np.zeros(0, np.int64)


def _is_title(text: str) -> bool:
    """Words, and not a word with a digit in it nor a row with a number in a cell."""
    cells = [cell.strip(' "') for cell in re.split(f"[{_SEPARATORS}]", text)]
    if any(map(_INTEGER.fullmatch, cells)) or not re.match(r"\W*[^\W\d]", text):
        return False
    return " " in text or not re.search(r"\d", text)


def _integers(entries: Iterator[tuple[int, str]], path: str, has_titles: bool) -> np.ndarray:
    ids = array.array("q")
    titles: list[tuple[int, str, ValueError]] = []
    for number, text in entries:
        try:
            ids.append(parse(text))
        except ValueError as error:
            if has_titles and text.startswith("#") and not text[1:2].isdigit():
                continue
            if has_titles and not ids and len(titles) < _MOST_TITLE_LINES and _is_title(text):
                titles.append((number, text, error))
                continue
            fault = str(error)
            if _SEVERAL.fullmatch(text) and not _ROUNDED.fullmatch(text) and "float" not in fault:
                fault = (
                    "is not one integer; write one id to a line, with no separators of thousands, "
                    "or if the file is a table, pass --column NAME"
                )
            raise ValueError(f"line {number} of {path}, {quoted(text)}, {fault}") from None
    for number, text, fault_of_title in titles:
        if not ids:
            raise ValueError(f"line {number} of {path}, {quoted(text)}, {fault_of_title}")
        terminal.note(f"line {number} of {path}, {quoted(text)}, is taken for a title")
    return np.array(ids, np.int64)
