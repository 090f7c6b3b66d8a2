"""Reads click logs in Criteo's format, and makes a synthetic one.

A line holds a label (0 or 1), 13 integer counts and 26 hexadecimal ids, of which all but the label
may be empty. Tabs, commas or semicolons separate them, and a file may be gzipped. If a header names
them Label, I1 to I13 and C1 to C26, they may come in any order and beside other columns.
"""

from __future__ import annotations

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

COUNTS, FIELDS = 13, 26
HELD_OUT_EVERY = 10
FIELD_NAMES = [f"C{number + 1}" for number in range(FIELDS)]
NAMES = ["Label", *(f"I{number + 1}" for number in range(COUNTS)), *FIELD_NAMES]

_CLEAN = re.compile(r"[01](?:\t(?:-?[0-9]{1,18})?){13}(?:\t(?:[0-9a-f]{8})?){26}")
# "1.000" may mean a thousand, so three decimals are refused.
_NUMBER = re.compile(r"[+-]?[0-9]{1,18}(?!\.[0-9]{3}$)(\.[0-9]*)?(e[+-]?[01]?[0-9])?")
_HEX = re.compile(r"(0x)?[0-9a-f]{1,16}")


class Layout(NamedTuple):
    """How many columns a file has, and which of them are the label, the counts and the ids."""

    width: int
    places: Sequence[int]


class Line(NamedTuple):
    path: Path
    number: int
    layout: Layout
    cells: list[str]

    def cleaned(self) -> str:
        """The line as Criteo would write it, or a ValueError that says what is wrong with it."""
        (width, places), cells = self.layout, self.cells
        where = f"{self.path}, line {self.number}"
        if len(cells) < width or "".join(cells[width:]).strip():
            what = "a label, 13 counts and 26 ids" if width == len(NAMES) else "as in the header"
            raise ValueError(f"{where}: expected {width} fields ({what}), got {len(cells)}")
        text = "\t".join([cells[place] for place in places])
        if _CLEAN.fullmatch(text):
            return text
        values = []
        for place, (clean, expected) in zip(places, _COLUMNS):
            cell = cells[place].strip().lower()
            values.append(clean(cell))
            if values[-1] is None:
                raise ValueError(
                    f"{where}: field {place + 1} must be {expected}, got {cell[:40]!a}"
                )
        return "\t".join(values)


def _label(cell: str) -> str | None:
    return _count(cell) if _count(cell) in ("0", "1") else None


def _count(cell: str) -> str | None:
    if _NUMBER.fullmatch(cell) and float(cell).is_integer():
        return str(int(float(cell)))
    return None if cell else ""


def _id(cell: str) -> str | None:
    if _HEX.fullmatch(cell):
        return f"{int(cell, 16):08x}"
    return None if cell else ""


_COLUMNS = (
    [(_label, "0 or 1")]
    + [(_count, "an integer or empty")] * COUNTS
    + [(_id, "up to 16 hexadecimal digits or empty")] * FIELDS
)


def read_lines(path: Path) -> Iterator[Line]:
    """The lines that hold examples, whatever the file's compression, encoding and line ends."""
    layout = None
    for number, cells in _records(path):
        if layout is None and _is_header(cells):
            layout = _layout_of(path, cells)
        else:
            layout = layout or Layout(len(NAMES), range(len(NAMES)))
            yield Line(path, number, layout, cells)
    if layout is None:
        raise ValueError(f"{path}: the file is empty")


def _records(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the number of its first line."""
    number, blank = 0, " \t,;\n\x1a"
    try:
        with open(path, "rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="replace")
            ahead, lines = itertools.tee(text)
            separator = max(
                "\t,;", key=next((line for line in ahead if line.strip(blank)), "").count
            )
            del ahead  # Or tee would keep every line for it.
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            for cells in reader:
                if "".join(cells).strip(blank):
                    yield number + 1, cells
                number = reader.line_num
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        where = f"{path}, after line {number}" if number else path
        raise ValueError(f"{where}: {getattr(error, 'strerror', None) or error}") from None


def _is_header(cells: list[str]) -> bool:
    return len(cells) > FIELDS and not any(_count(cell.strip()) for cell in cells[: 1 + COUNTS])


def _layout_of(path: Path, header: list[str]) -> Layout:
    """By name. A header of other names stands over the usual columns, in the usual order."""
    names = [cell.strip().title() for cell in header]
    while not names[-1]:
        names.pop()
    # Kaggle's test file is as wide as the usual one, with an Id in place of the label.
    if len(names) == len(NAMES) and set(names) != set(NAMES) and names[0] != "Id":
        return Layout(len(NAMES), range(len(NAMES)))
    for name in NAMES:
        if names.count(name) != 1:
            raise ValueError(
                f"{path}: the header must name {name} once, not {names.count(name)} times"
            )
    return Layout(len(names), [names.index(name) for name in NAMES])


class Reader:
    """One rank's slice of each batch of the training examples, or of the held-out ones.

    Every rank reads every line and parses only its own, so all take the same number of steps.
    A malformed line ends the dataset and is described in `error`. An element is a dict of:

        labels      float32 [batch]
        counts      float32 [batch, 13], with 0 where empty
        C1 to C26   int64 [batch], with an id of its own for empty
        whole       int64 []: the batch's examples over all ranks
    """

    def __init__(
        self, paths: Sequence[Path], batch_size: int, held_out: bool, rank: int = 0, ranks: int = 1
    ) -> None:
        self.skip = 0  # examples to pass over, read when the iterator starts
        self.error: str | None = None
        self._paths, self._batch_size, self._held_out = paths, batch_size, held_out
        self._own = slice(rank, None, ranks)

    def dataset(self) -> tf.data.Dataset:
        lines = tf.data.Dataset.from_generator(self._batches, (tf.string, tf.int64), ([None], []))
        return lines.map(_parse, num_parallel_calls=2).prefetch(2)

    def _batches(self) -> Iterator[tuple[np.ndarray, int]]:
        everything = itertools.chain.from_iterable(map(read_lines, self._paths))
        wanted = [not self._held_out] * (HELD_OUT_EVERY - 1) + [self._held_out]
        lines = itertools.compress(everything, itertools.cycle(wanted))
        lines = itertools.islice(lines, self.skip, None)
        try:
            for batch in iter(lambda: list(itertools.islice(lines, self._batch_size)), []):
                yield np.array([line.cleaned() for line in batch[self._own]], object), len(batch)
        except ValueError as error:  # TensorFlow would bury the message in its own
            self.error = str(error)


@tf.autograph.experimental.do_not_convert
def _parse(lines: tf.Tensor, whole: tf.Tensor) -> dict[str, tf.Tensor]:
    defaults = [[0.0]] * (1 + COUNTS) + [[""]] * FIELDS
    label, *columns = tf.io.decode_csv(lines, defaults, field_delim="\t", use_quote_delim=False)
    hashes = tf.strings.to_hash_bucket_fast(tf.stack(columns[COUNTS:], 1), 2**58)
    ids = dict(zip(FIELD_NAMES, tf.unstack(hashes, axis=1)))
    return {"labels": label, "counts": tf.stack(columns[:COUNTS], 1), "whole": whole, **ids}


def with_distinct_fields(batch: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """For one table that holds all fields, in which no two of them may share an id."""
    return {**batch, **{name: batch[name] * 32 + n for n, name in enumerate(FIELD_NAMES)}}


def write_synthetic(path: Path, examples: int) -> None:
    """Zipf-distributed ids, with clicks that depend on a hidden weight for each, and on a count."""
    random = np.random.default_rng(0)
    counts = random.geometric(0.2, (examples, COUNTS)) - 1
    logits = 0.3 * np.log1p(counts[:, 0]) - 1.5
    columns = list(counts.T.astype(str))
    for size in np.geomspace(5, 20_000, FIELDS).astype(int):
        which = random.zipf(1.3, examples) % size
        logits += random.normal(0, 0.4, size)[which]
        columns.append(np.array([f"{n:08x}" for n in random.integers(0, 2**32, size)])[which])
    columns = [np.where(random.random(examples) < 0.05, "", column).tolist() for column in columns]
    clicked = np.where(random.logistic(size=examples) < logits, "1", "0").tolist()
    path.write_text("".join("\t".join(cells) + "\n" for cells in zip(clicked, *columns)))
