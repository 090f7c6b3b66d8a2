"""Reads numbers from one of TensorFlow's checkpoints, without TensorFlow.

`PREFIX.index` is a table in LevelDB's format, with no compression. It maps each tensor's name to a
`BundleEntryProto`, which gives its place in a file `PREFIX.data-*` and its CRC-32C. The entry of a
partitioned variable lists its slices, and each of those has an entry of its own.
"""

from __future__ import annotations

import collections
import io
import itertools
from typing import Any, Iterable, Iterator, NamedTuple

import google_crc32c
import numpy as np

from mxrec.format import files
from mxrec.io import paths

# By the numbers of TensorFlow's `DataType`.
TYPES = {
    **{1: "float32", 2: "float64", 14: "bfloat16", 19: "float16", 8: "complex64", 10: "bool"},
    **{3: "int32", 5: "int16", 6: "int8", 9: "int64"},
    **{4: "uint8", 17: "uint16", 22: "uint32", 23: "uint64"},
}
_FOOTER_BYTES = 48
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_SKIPPED_AT_ONCE = 1 << 20


def numpy_type(name: str) -> np.dtype:
    """NumPy has no bfloat16, so that is held as its bits."""
    return np.dtype("uint16" if name == "bfloat16" else name)


class Entry(NamedTuple):
    """A tensor, or a slice of one.

    Attributes:
      dtype: one of `TYPES`, or "another type".
      slices: for a partitioned tensor, each slice's start and length on each axis. A length of -1
        stands for the whole axis.
    """

    shard: int
    offset: int
    size: int
    crc: int
    dtype: str
    shape: tuple[int, ...]
    slices: list[list[tuple[int, int]]]


class TensorBundle:
    """A checkpoint at a path or a URL. A file that is missing or damaged raises `ValueError`.

    Attributes:
      checksum: that of its index, as pointers have it.
    """

    def __init__(self, prefix: str) -> None:
        self.prefix, self._fs = prefix, paths.file_system(prefix)
        path = f"{prefix}.index"
        files.size_of(path)
        index = self._fs.read(path)
        self.checksum = files.checksum(index)
        try:
            self._entries = dict(_table(index))
            self._shards = _number(_message(self._entries.pop(b"")), 1)
        except (ValueError, LookupError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None

    def entry(self, name: str) -> Entry | None:
        stored = self._entries.get(name.encode())
        return None if stored is None else _entry(stored)

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """These tensors, whole. Each file is read once from its start, as a store allows."""
        tensors = {}
        pieces: list[tuple[Entry, np.ndarray]] = []
        for name in set(names):
            whole = _entry(self._entries[name.encode()])
            tensor = tensors[name] = np.empty(whole.shape, numpy_type(whole.dtype))
            own = list(self._slices(name, whole, tensor)) or [(whole, tensor)]
            if sum(place.size for _, place in own) != tensor.size:
                raise ValueError(f'{self.prefix} has only some partitions of "{name}"')
            pieces += own
        pieces.sort(key=lambda piece: piece[0][:3])
        for shard, group in itertools.groupby(pieces, lambda piece: piece[0].shard):
            self._fill(f"{self.prefix}.data-{shard:05}-of-{self._shards:05}", group)
        return tensors

    def _slices(self, name: str, whole: Entry, tensor: Any) -> Iterator[tuple[Entry, np.ndarray]]:
        for extents in whole.slices:
            key = _slice_key(name, extents)
            if key in self._entries:
                place = (slice(at, None if length < 0 else at + length) for at, length in extents)
                yield _entry(self._entries[key]), tensor[(*place, ...)]

    def _fill(self, path: str, pieces: Iterable[tuple[Entry, np.ndarray]]) -> None:
        with self._fs.open(path, files.size_of(path)) as file:
            reached = 0
            for entry, place in pieces:
                _skip(file, entry.offset - reached)
                data, reached = file.read(entry.size), entry.offset + entry.size
                if len(data) != place.nbytes or _masked_crc(data) != entry.crc:
                    raise ValueError(
                        f"{path} is truncated or damaged: the tensor at byte {entry.offset} does "
                        "not have its checksum"
                    )
                place[...] = np.frombuffer(data, place.dtype).reshape(place.shape)


def _skip(file: io.BufferedReader, count: int) -> None:
    if file.seekable():
        file.seek(count, io.SEEK_CUR)
        return
    for left in range(count, 0, -_SKIPPED_AT_ONCE):
        file.read(min(left, _SKIPPED_AT_ONCE))


def _masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def _varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = stream.read(1)
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value


def _table(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    if not data.endswith(_MAGIC):
        raise ValueError("it does not end as an index does")
    footer = io.BytesIO(data[-_FOOTER_BYTES:])
    _varint(footer), _varint(footer)  # The place of a block that TensorFlow leaves empty.
    for _, place in _block(data, footer):
        yield from _block(data, io.BytesIO(place))


def _block(data: bytes, place: io.BytesIO) -> Iterator[tuple[bytes, bytes]]:
    """Each key is stored as the length of what it shares with the one before, and the rest."""
    start = _varint(place)
    end = start + _varint(place)
    if _masked_crc(data[start : end + 1]) != int.from_bytes(data[end + 1 : end + 5], "little"):
        raise ValueError(f"the block at byte {start} does not have its checksum")
    if data[end]:
        raise ValueError(f"the block at byte {start} is compressed")
    restarts = int.from_bytes(data[end - 4 : end], "little")
    body, key = data[start : end - 4 * (restarts + 1)], b""
    stream = io.BytesIO(body)
    while stream.tell() < len(body):
        shared, own, size = _varint(stream), _varint(stream), _varint(stream)
        key = key[:shared] + stream.read(own)
        yield key, stream.read(size)


def _message(data: bytes) -> dict[int, list[Any]]:
    """A protocol buffer's values, by the numbers of their fields."""
    fields: dict[int, list[Any]] = collections.defaultdict(list)
    stream = io.BytesIO(data)
    while stream.tell() < len(data):
        field, kind = divmod(_varint(stream), 8)
        if kind == 0:
            fields[field].append(_varint(stream))
        elif kind == 2:
            fields[field].append(stream.read(_varint(stream)))
        else:
            fields[field].append(int.from_bytes(stream.read(4 if kind == 5 else 8), "little"))
    return fields


def _number(fields: dict[int, list[Any]], field: int, default: int = 0) -> int:
    return int(fields[field][-1]) if fields[field] else default


def _entry(data: bytes) -> Entry:
    fields = _message(data)
    axes = map(_message, _message(b"".join(fields[2]))[2])
    slices = [
        [(_number(extent, 1), _number(extent, 2, -1)) for extent in map(_message, _message(s)[1])]
        for s in fields[7]
    ]
    shard, offset, size, crc = (_number(fields, field) for field in (3, 4, 5, 6))
    dtype = TYPES.get(_number(fields, 1), "another type")
    return Entry(shard, offset, size, crc, dtype, tuple(_number(a, 1) for a in axes), slices)


def _slice_key(name: str, extents: list[tuple[int, int]]) -> bytes:
    """In TensorFlow's `OrderedCode`, where a number begins with a one for each of its bytes."""
    key = b"\0" + name.encode() + b"\0\1" + (bytes([1, len(extents)]) if extents else b"\0")
    for number in itertools.chain.from_iterable(extents):
        size = max(number, 0).bit_length() // 7 + 1
        key += (number % 256**size ^ (2**size - 1) << 7 * size).to_bytes(size, "big")
    return key
