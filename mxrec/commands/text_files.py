"""Opens the files that people give to the commands, and reads tables of text."""

from __future__ import annotations

import collections
import contextlib
import csv
import gzip
import io
import itertools
import os
import re
import tempfile
import zlib
from typing import Any, Iterable, Iterator, Sequence

from mxrec.config.text import decoded
from mxrec.format import files
from mxrec.io import client, paths

# A header is looked for in so many lines.
_FIRST_LINES = 200
_SEPARATORS = "\t;,| "
_NUMBER = re.compile(r"[+-]?[0-9][0-9.,]*([eE][+-]?[0-9]+)?")


@contextlib.contextmanager
def opened(path: str) -> Iterator[io.BufferedReader]:
    """A local file or a pipe, or a copy of the file at a URL."""
    with contextlib.ExitStack() as stack:
        if paths.is_url(path):
            copy = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "copy")
            client.download(path, files.size_of(path), copy)
            path = copy
        yield stack.enter_context(open(path, "rb"))


def lines_of(file: io.BufferedReader, path: str) -> Iterator[str]:
    """Lines of UTF-8, UTF-16 or UTF-32 with any ends. Other bytes are kept, as surrogates."""
    source: Any = gzip.GzipFile(fileobj=file) if path.lower().endswith(".gz") else file
    try:
        start = source.peek(4)[:4]
        if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise ValueError(f"{path} is a spreadsheet or an archive; save it as CSV")
        yield from decoded(source, start)
    except UnicodeError as error:
        raise ValueError(f"{path} is not text ({error}); save it as UTF-8") from None
    except (EOFError, zlib.error) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None


def _cells(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _separator(lines: list[str]) -> str:
    """The first that splits most lines into the same number of cells, and more than one."""
    filled = [line.strip("\n ") for line in lines if line.strip()]
    for least in (0.9, 0.5, 0.0):
        for separator in _SEPARATORS if least else _SEPARATORS.strip(" "):
            with contextlib.suppress(csv.Error):
                widths = collections.Counter(len(row) for row in _cells(filled, separator))
                if any(width > 1 and n > least * len(filled) for width, n in widths.items()):
                    return separator
    return ","


class TextTable:
    """A file of separated values, whose title and blank rows are passed over.

    Attributes:
      names: those of the header, or `column_1` and so on where there is none.
    """

    def __init__(self, lines: Iterator[str], path: str, strings: bool) -> None:
        first = list(itertools.islice(lines, _FIRST_LINES))
        self._path, self._separator = path, _separator(first)
        self._reader = _cells(itertools.chain(first, lines), self._separator)
        self._first = list(itertools.islice(self._read(), _FIRST_LINES // 2))
        if not self._first:
            raise ValueError(f"{path} is empty")
        start, has_header = self._start(strings)
        cells = [cell.strip() for cell in self._first[start][1]]
        self._first = self._first[start + has_header :]
        self._width = len(cells)
        self.names = [c if has_header and c else f"column_{n}" for n, c in enumerate(cells, 1)]

    def _read(self) -> Iterator[tuple[int, list[str]]]:
        try:
            for cells in self._reader:
                if "".join(cells).strip():
                    yield self._reader.line_num, cells
        except csv.Error as error:
            raise ValueError(
                f"line {self._reader.line_num} of {self._path} is not CSV ({error}); look for a "
                "stray quote in it or before it"
            ) from None

    def _start(self, strings: bool) -> tuple[int, bool]:
        """The place of the first row that is no title, and whether that is a header."""
        rows = [cells for _, cells in self._first]
        ((width, _),) = collections.Counter(map(len, reversed(rows))).most_common(1)
        most = max(map(_filled, rows))
        # A title leaves most cells empty, or has fewer of them.
        full = [n for n, row in enumerate(rows) if len(row) >= width and 2 * _filled(row) > most]
        numbers = [sum(bool(_NUMBER.fullmatch(cell.strip())) for cell in row) for row in rows]
        data = next((n for n, row in enumerate(rows) if numbers[n] and len(row) >= width), None)
        # In a single column, only a first number tells a title and a header from the values.
        if data is None or ((most > 1 or strings) and full and full[0] < data):
            return (full or [0])[0], True
        return (data - 1, True) if data and most == 1 else (data, False)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row with the number of its line, and with a cell for each name."""
        width = self._width
        for line, cells in itertools.chain(self._first, self._read()):
            if len(cells) != width:
                if _filled(cells[width:]):
                    raise ValueError(
                        f"line {line} of {self._path} has {len(cells)} cells, and the table has "
                        f"{width} columns; put quotes around a value that has a {self._separator!r}"
                    )
                cells = (cells + [""] * width)[:width]
            yield line, cells


def choose_columns(names: Sequence[str], asked: Sequence[str], path: str) -> list[int]:
    """The places of the columns that were asked for, or of all."""
    for name in asked:
        if names.count(name) != 1:
            known = ", ".join(f'"{other}"' for other in names)
            how_many = "more than one" if name in names else "no"
            raise ValueError(f'{path} has {how_many} column "{name}"; it has {known}')
    return [names.index(name) for name in dict.fromkeys(asked)] or list(range(len(names)))
