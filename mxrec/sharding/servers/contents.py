"""`Contents` of the shards on parameter servers, which stream through the chief's session."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import secrets
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec.format.contents import Chunk, Contents, Progress, Restore, Snapshot
from mxrec.format.header import Header
from mxrec.runtime import state
from mxrec.runtime.native import core
from mxrec.sharding.servers.shard import RemoteShard

Call = Callable[..., Any]  # Takes a command and its arguments, and gives a result and a chunk.


class _Snapshot(Snapshot):
    """Each group can be read once."""

    def __init__(self, call: Call, header: Header, incremental: bool) -> None:
        self._call, self.incremental = call, incremental
        self.progress, self.size = header.progress, header.size
        self.exact_state, lengths = header.exact_state, header.lengths
        self.row_count, self.waiting_count = lengths["rows"], lengths["waiting"]
        self.removed_count = lengths["removed_rows"]
        self.removed_waiting_count = lengths["removed_waiting"]
        self.accumulated_count = lengths["accumulated"]

    def _read(self, group: str, count: int, chunk_rows: int) -> Iterator[Chunk]:
        while count > 0:
            _, chunk = self._call("read", group=group, chunk_rows=chunk_rows)
            count -= len(chunk["ids"])
            yield chunk

    def rows(self, chunk_rows: int) -> Iterator[Chunk]:
        return self._read("rows", self.row_count, chunk_rows)

    def waiting(self, chunk_rows: int) -> Iterator[Chunk]:
        return self._read("waiting", self.waiting_count, chunk_rows)

    def removed(self, chunk_rows: int) -> Iterator[np.ndarray]:
        return (chunk["ids"] for chunk in self._read("removed", self.removed_count, chunk_rows))

    def removed_waiting(self, chunk_rows: int) -> Iterator[np.ndarray]:
        chunks = self._read("removed_waiting", self.removed_waiting_count, chunk_rows)
        return (chunk["ids"] for chunk in chunks)

    def accumulated(self, chunk_rows: int) -> Iterator[Chunk]:
        return self._read("accumulated", self.accumulated_count, chunk_rows)

    def commit(self, base: str) -> None:
        self._call("commit_snapshot", base=base)

    def detach(self) -> Snapshot:
        raise RuntimeError("a parameter server's snapshot can be read only within its scope")


class _Restore(Restore):
    def __init__(self, call: Call) -> None:
        self._call = call

    def put_rows(self, chunk: Chunk) -> None:
        self._call("put", group="rows", chunk=chunk)

    def put_waiting(self, chunk: Chunk) -> None:
        self._call("put", group="waiting", chunk=chunk)

    def put_accumulated(self, chunk: Chunk) -> None:
        self._call("put", group="accumulated", chunk=chunk)


class ServerContents(Contents):
    """Some shards of one table. Only each of its `shards()` has snapshots and restores."""

    def __init__(self, sess: tf.Session, shards: Sequence[tuple[RemoteShard, int]]) -> None:
        """`shards` come with their handles in that session."""
        self._sess, self._shards = sess, shards
        self.serial = hash(tuple(handle for _, handle in shards))

    def shards(self) -> list[Contents]:
        return [ServerContents(self._sess, [each]) for each in self._shards]

    def _calls(self) -> list[Call]:
        return [
            functools.partial(shard.client.call, self._sess, shard.server, handle)
            for shard, handle in self._shards
        ]

    def _each(self, command: str, **arguments: Any) -> list[Any]:
        return [call(command, **arguments)[0] for call in self._calls()]

    def _ask(self, method: str, *values: Any) -> list[Any]:
        return self._each("ask", method=method, values=values)

    def is_chief(self) -> bool:
        """Whether this graph was the last to initialize or load the table."""
        return any(self._each("is_chief"))

    def reserve(self) -> None:
        for (shard, _), call in zip(self._shards, self._calls()):
            call("reserve", options=shard.options)

    def release(self) -> None:
        for (shard, _), call in zip(self._shards, self._calls()):
            call("release", options=shard.options)

    def is_just_loaded(self) -> bool:
        return all(self._ask("is_just_loaded"))

    def is_interrupted(self) -> bool:
        return any(self._ask("is_interrupted"))

    def mark_interrupted(self, empty: bool) -> None:
        self._each("mark_interrupted", empty=empty)

    def keep_weights(self) -> bool:
        return all(self._ask("keep_weights"))

    def is_as_new(self) -> bool:
        return all(self._ask("is_as_new"))

    def require_load(self, message: str) -> None:
        self._each("require_load", message=message)

    def reset_state(self) -> None:
        self._ask("reset_state")

    def clock(self) -> int:
        return core.common_time(self._ask("clock"))

    def evict(self, now: int) -> tuple[int, int]:
        gone, left = map(sum, zip(*self._ask("evict", now)))
        return gone, left

    def base(self) -> str:
        first, *others = self._ask("base")
        return first if all(other == first for other in others) else ""

    @contextlib.contextmanager
    def snapshot(self, since: str = "") -> Iterator[Snapshot]:
        with self._transfer("begin_snapshot", since=since) as (call, found):
            yield _Snapshot(call, Header.from_json(found["header"]), found["incremental"])
            call("end")

    @contextlib.contextmanager
    def restore(self, progress: Progress, base: str = "") -> Iterator[Restore]:
        fields = dataclasses.asdict(progress)
        with self._transfer("begin_restore", progress=fields, base=base) as (call, _):
            yield _Restore(call)
            call("commit_restore")

    @contextlib.contextmanager
    def _transfer(self, command: str, **arguments: Any) -> Iterator[tuple[Call, Any]]:
        """Begins a snapshot or a restore, and gives it up if the scope raises."""
        if len(self._shards) > 1:
            raise RuntimeError(
                f"{self._shards[0][0].spec.about}it has a shard on each parameter server, and this "
                "would hold only one; save it with mxrec.Saver or mxrec.EmbeddingTableSaver"
            )
        call = functools.partial(self._calls()[0], token=secrets.token_hex(8))
        found, _ = call(command, timeout_secs=state.current().config.timeout_secs, **arguments)
        try:
            yield call, found
        except BaseException:
            with contextlib.suppress(tf.errors.OpError):  # The server may be gone.
                call("end")
            raise
