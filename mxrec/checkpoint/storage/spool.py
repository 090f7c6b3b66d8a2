"""Arrays on their way to and from a URL wait on the local disk, so no table waits for the network.

The files have no names, and so go with the process however it ends.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import tempfile
from typing import IO, Any, Callable, Iterator, Mapping

from mxrec.checkpoint import signals
from mxrec.checkpoint.storage import overlap, remote

_unsent: dict[str, IO[bytes]] = {}
# For each scope of `fetched`, its file's descriptor, and where in that each URL's bytes begin.
_fetched: list[tuple[int, dict[str, int]]] = []


def describe(url: str) -> str:
    """The name under which a full disk is reported."""
    return f"the copy of {url} in {tempfile.gettempdir()} (TMPDIR)"


def create(url: str) -> int:
    """A descriptor for the caller to write and close. `send` then uploads what it wrote."""
    _unsent[url] = tempfile.TemporaryFile()  # noqa: SIM115 (`send` or `drop` closes it)
    return os.dup(_unsent[url].fileno())


def send(url: str) -> None:
    """Uploads what has been written for this URL, if anything waits."""
    if url in _unsent:
        with _unsent.pop(url) as file:
            remote.upload(f"/proc/self/fd/{file.fileno()}", url)


def drop(start: str) -> None:
    """Forgets what waits for the URLs that begin so."""
    for url in [url for url in list(_unsent) if url.startswith(start)]:
        _unsent.pop(url).close()


@contextlib.contextmanager
def fetched(sizes: Mapping[str, int], advance: Callable[[int], Any]) -> Iterator[None]:
    """A scope in which `open_url` reads these URLs from a copy. `advance` is told of the bytes."""
    starts = dict(zip(sizes, itertools.accumulate([0, *sizes.values()])))
    with tempfile.TemporaryFile() as file:

        def fetch(url: str) -> None:
            at = starts[url]
            for block in remote.blocks(url, sizes[url]):
                rest = memoryview(block)
                while rest:
                    try:
                        written = os.pwrite(file.fileno(), rest, at)
                    except OSError as error:
                        raise OSError(error.errno, error.strerror, describe(url)) from None
                    rest, at = rest[written:], at + written
                advance(len(block))
                signals.safe_point()

        overlap.for_each(sorted(sizes, key=lambda url: -sizes[url]), fetch)
        copy = file.fileno(), starts
        _fetched.append(copy)
        try:
            yield
        finally:
            _fetched.remove(copy)


def has(url: str) -> bool:
    return any(url in starts for _, starts in list(_fetched))


def open_url(url: str, size: int) -> io.BufferedReader:
    """Reads a file of this size from its start."""
    for descriptor, starts in list(_fetched):
        if url in starts:
            # Opened anew, it has its own position, and outlives another thread's scope.
            copy = open(f"/proc/self/fd/{descriptor}", "rb")  # noqa: SIM115 (the caller closes it)
            copy.seek(starts[url])
            return copy
    return io.BufferedReader(_Stream(remote.blocks(url, size)))


class _Stream(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size
