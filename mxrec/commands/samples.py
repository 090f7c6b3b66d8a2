"""Reads a sample of ids from CSV, Parquet or `.npz`, and counts how often each id occurs."""

from __future__ import annotations

import collections
import contextlib
import io
import itertools
import os
import tempfile
import zipfile
import zlib
from typing import IO, Any, Iterator, Sequence

import numpy as np
import xxhash

from mxrec.commands import ids as id_text
from mxrec.commands import terminal, text_files
from mxrec.io import progress

_BATCH = 1 << 18  # The values that are read at a time.
_RUN = 1 << 21  # Those that all columns together keep in memory.
_PART = 1 << 19  # The distinct ids of runs that are merged at a time.
_PART_BITS = 12
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_PAIR = np.dtype([("hash", "<u8"), ("count", "<i8")])
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n", "-"}


class Tally:
    """Counts one column's ids, in memory that does not grow with them.

    Sorted runs of hashes with their counts go to a scratch file. The hash has no collisions. Each
    range of hashes is then read from all runs, and merged.

    Attributes:
      fault: why the column is not one of ids, if it is not.
    """

    def __init__(self, name: str, scratch: IO[bytes], room: int) -> None:
        self.name, self.fault, self._scratch, self._room = name, "", scratch, room
        self._waiting: list[np.ndarray] = []
        self._runs: list[np.ndarray] = []  # Where each range begins in the file, and the last ends.

    def add(self, ids: np.ndarray) -> None:
        self._waiting.append(ids.astype(np.int64).view(np.uint64) * _SPREAD)
        if sum(map(len, self._waiting)) >= self._room:
            self._spill()

    def _spill(self) -> None:
        hashes, counts = np.unique(np.concatenate(self._waiting), return_counts=True)
        self._waiting, pairs = [], np.empty(len(hashes), _PAIR)
        pairs["hash"], pairs["count"] = hashes, counts
        starts = np.arange(1 << _PART_BITS, dtype=np.uint64) << np.uint64(64 - _PART_BITS)
        places = np.append(np.searchsorted(hashes, starts), len(hashes))
        self._runs.append(self._scratch.seek(0, os.SEEK_END) + _PAIR.itemsize * places)
        self._scratch.write(pairs.tobytes())

    def spectrum(self) -> dict[int, int]:
        """For each number of occurrences, how many ids have it."""
        if self._waiting:
            self._spill()
        total = sum(int(run[-1] - run[0]) for run in self._runs) // _PAIR.itemsize
        parts = min(total // _PART + 1, 1 << _PART_BITS)
        edges = np.linspace(0, 1 << _PART_BITS, parts + 1).astype(int)
        found: collections.Counter[int] = collections.Counter()
        with progress.bar(f"counting {self.name}", total, unit=" ids") as advance:
            for first, last in zip(edges, edges[1:]):
                data = b"".join(self._read(run[first], run[last]) for run in self._runs)
                pairs = np.frombuffer(data, _PAIR)
                if len(pairs):
                    order = np.argsort(pairs["hash"], kind="stable")  # Quick on sorted runs.
                    hashes = pairs["hash"][order]
                    starts = np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1]))
                    counts = np.add.reduceat(pairs["count"][order], starts)
                    values, sizes = np.unique(counts, return_counts=True)
                    found.update(dict(zip(values.tolist(), sizes.tolist())))
                advance(len(pairs))
        return dict(found)

    def _read(self, start: int, end: int) -> bytes:
        self._scratch.seek(start)
        return self._scratch.read(end - start)


def _of_strings(values: Sequence[Any]) -> np.ndarray:
    """Only which values are equal matters here, so any good hash will do."""
    encoded = (v if isinstance(v, bytes) else v.encode("utf-8", "surrogatepass") for v in values)
    return np.array([xxhash.xxh3_64_intdigest(value) for value in encoded if value], np.uint64)


def _of_array(values: np.ndarray) -> np.ndarray:
    """Raises `ValueError` with the reason why they are not ids."""
    if values.dtype.kind in "iub":
        return values
    if values.dtype.kind in "SU":
        return _of_strings(values.tolist())
    if values.dtype.kind != "f":
        raise ValueError(f"it holds values of the type {values.dtype}")
    values = values[~np.isnan(values)]
    exact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
    for value in values[(values != np.floor(values)) | (np.abs(values) >= exact)][:1]:
        fault = "may have lost digits" if abs(value) >= exact else "is not an integer"
        raise ValueError(f"it holds the float {value}, which {fault}; store ids as integers")
    return values


def _of_cells(cells: Sequence[str], lines: Sequence[int]) -> np.ndarray:
    with contextlib.suppress(ValueError, OverflowError):
        if "_" not in "".join(cells):  # Python would read 1_2 as 12.
            return np.array(list(map(int, filter(None, cells))), np.int64)
    ids = []
    for line, cell in zip(lines, map(str.strip, cells)):
        if cell.lower() not in _MISSING:
            try:
                is_unsigned = cell.isdecimal() and len(cell) <= 20 and 2**63 <= int(cell) < 2**64
                ids.append(int(cell) - 2**64 if is_unsigned else id_text.parse(cell))
            except ValueError as error:
                raise ValueError(f"in line {line}, {id_text.quoted(cell)} {error}") from None
    return np.array(ids, np.int64)


class Sample:
    """A file's columns, as `tallies`. One without ids is an error only if it was asked for."""

    def __init__(self, path: str, asked: Sequence[str], strings: bool, scratch: IO[bytes]) -> None:
        self._path, self._asked, self._strings, self._scratch = path, asked, strings, scratch
        self.tallies: dict[int, Tally] = {}

    def _choose(self, names: Sequence[str]) -> None:
        places = text_files.choose_columns(names, self._asked, self._path)
        room = max(_RUN // max(len(places), 1), _BATCH)
        self.tallies = {place: Tally(names[place], self._scratch, room) for place in places}

    @contextlib.contextmanager
    def _trying(self, tally: Tally) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if self._asked:
                about = f'the column "{tally.name}" of {self._path}'
                raise ValueError(f"{about} is not of ids: {error}") from None
            tally.fault = str(error)

    def _sound(self) -> list[tuple[int, Tally]]:
        return [(place, tally) for place, tally in self.tallies.items() if not tally.fault]

    def read_text(self, file: io.BufferedReader) -> Iterator[None]:
        text = text_files.lines_of(file, self._path)
        table = text_files.TextTable(text, self._path, self._strings)
        self._choose(table.names)
        rows, length = table.rows(), max(_BATCH // 4 // len(table.names), 1)
        for batch in iter(lambda: list(itertools.islice(rows, length)), []):
            lines, cells = zip(*batch)
            columns = list(zip(*cells))
            for place, tally in self._sound():
                with self._trying(tally):
                    if self._strings:
                        tally.add(_of_strings([cell.strip() for cell in columns[place]]))
                    else:
                        tally.add(_of_cells(columns[place], lines))
            yield

    def read_npz(self, file: io.BufferedReader) -> Iterator[None]:
        try:
            with zipfile.ZipFile(file) as archive:
                members = [name for name in archive.namelist() if name.endswith(".npy")]
                self._choose([name[: -len(".npy")] for name in members])
                for place, tally in self._sound():
                    with archive.open(members[place]) as member, self._trying(tally):
                        for values in _npy_chunks(member):
                            tally.add(_of_array(values))
                            yield
        except (zipfile.BadZipFile, EOFError, zlib.error, RuntimeError) as error:
            raise ValueError(f"{self._path} is not a sound .npz file: {error}") from None

    def read_parquet(self, file: io.BufferedReader) -> Iterator[None]:
        try:
            import pyarrow
            import pyarrow.parquet
        except ModuleNotFoundError:
            raise ValueError("Parquet needs pyarrow; run `pip install pyarrow`") from None
        try:
            source = pyarrow.parquet.ParquetFile(file)
            names = source.schema_arrow.names
            self._choose(names)
            for place, tally in self._sound():
                for batch in source.iter_batches(_BATCH, columns=[names[place]]):
                    with self._trying(tally):
                        tally.add(_of_arrow(batch.column(0), pyarrow.types))
                    if tally.fault:
                        break
                    yield
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(f"{self._path} is not a sound Parquet file: {error}") from None


def _npy_chunks(member: IO[bytes]) -> Iterator[np.ndarray]:
    npy: Any = np.lib.format
    is_first = npy.read_magic(member) == (1, 0)
    _, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(member)
    if dtype.hasobject or not dtype.itemsize:
        raise ValueError("it holds Python objects; save it with astype(str) or astype('int64')")
    size = max(8 * _BATCH // dtype.itemsize, 1) * dtype.itemsize
    for data in iter(lambda: member.read(size), b""):
        yield np.frombuffer(data, dtype)


def _of_arrow(values: Any, types: Any) -> np.ndarray:
    """Lists are flattened and nulls are dropped, which keeps integers from becoming floats."""
    while hasattr(values.type, "value_type"):
        values = (
            values.dictionary_decode() if types.is_dictionary(values.type) else values.flatten()
        )
    values = values.drop_null()
    if (
        any(word in str(values.type) for word in ("string", "binary"))
        and not values.type.num_fields
    ):
        return _of_strings(values.to_pylist())
    if not (types.is_integer(values.type) or types.is_floating(values.type)):
        raise ValueError(f"it holds values of the type {values.type}")
    return _of_array(values.to_numpy())


def spectra(path: str, asked: Sequence[str], strings: bool) -> list[tuple[str, dict[int, int]]]:
    """The name and the `Tally.spectrum` of each column of ids."""
    with text_files.opened(path) as file, tempfile.TemporaryFile() as scratch:
        sample, start = Sample(path, asked, strings, scratch), file.peek(4)[:4]
        read = sample.read_text
        if start == b"PAR1" or path.lower().endswith(".parquet"):
            read = sample.read_parquet
        elif path.lower().endswith(".npz"):
            read = sample.read_npz
        with progress.bar("reading", os.fstat(file.fileno()).st_size) as advance:
            done = 0
            for _ in read(file):
                reached = max(file.tell(), done) if not file.closed and file.seekable() else done
                advance(reached - done)
                done = reached
        found = []
        for tally in sample.tallies.values():
            spectrum = {} if tally.fault else tally.spectrum()
            if spectrum:
                found.append((tally.name, spectrum))
            elif tally.fault or not tally.name.startswith("column_"):
                fault = tally.fault or "it is empty"
                terminal.note(f'the column "{tally.name}" is left out: {fault}')
    if not found:
        raise ValueError(f"{path} has no column of ids")
    return found
