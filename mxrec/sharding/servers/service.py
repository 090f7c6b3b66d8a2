"""Runs on a parameter server, and answers what its clients ask of a shard outside a step.

A client is one graph of one task, and has a random number. A shard's *chief* is the client that has
last initialized or loaded it. The op `MxrecCallShard` brings each request here.

A save never holds a shard's lock between two requests, as it reads a copy-on-write snapshot. A load
does, so meanwhile ops fail before they reach the lock: waiting for it, they could take all of the
server's threads. Both end when the client falls silent, or when another takes over as the chief.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import tempfile
import threading
from typing import Any, Callable, Iterator

import tensorflow.compat.v1 as tf

from mxrec.backends.detached import DetachedSnapshot
from mxrec.backends.index_contents import IndexContents
from mxrec.config import checks
from mxrec.format.arrays import chunk_length
from mxrec.format.contents import Chunk, Progress, Snapshot
from mxrec.format.header import GROUPS, Header
from mxrec.runtime.native import core
from mxrec.sharding.servers import encoding

# The methods of `Contents` that need nothing else.
PLAIN = frozenset(
    ("is_just_loaded", "is_interrupted", "is_as_new", "keep_weights", "reset_state")
    + ("clock", "evict", "base")
)
_ABANDONED = "the task that was loading it stopped halfway; load it again, or run its clear()"


class Stage(enum.IntEnum):
    """Who may use a shard. The chief's first training lookup opens it, as does a `clear`."""

    OPEN = 0  # All clients.
    STARTING = 1  # Its chief, who opens it with `tf.tables_initializer()` or by loading it.
    UNLOADED = 2  # Its chief, who has yet to load it.
    LOADING = 3  # None.


class _Failure(Exception):
    def __init__(self, message: str, code: int = tf.errors.FAILED_PRECONDITION) -> None:
        super().__init__(message)
        self.error_code, self.message = code, message


@dataclasses.dataclass
class _Transfer:
    """A snapshot that a client is reading, or a restore that it is filling."""

    target: Any
    resources: contextlib.ExitStack
    timeout_secs: float
    stage_before: Stage | None = None  # Only a restore has one.
    readers: dict[str, Iterator[Any]] = dataclasses.field(default_factory=dict)
    timer: threading.Timer | None = None


class ServedShard:
    """One shard. Its public methods are the commands, and take the client first."""

    def __init__(self, handle: int, name: str, options: dict[str, Any]) -> None:
        self._handle, self._contents = handle, IndexContents(handle)
        self.about, self._options = checks.about(name), options
        self.lock = threading.RLock()
        self._transfers: dict[str, _Transfer] = {}
        self._latest: tuple[str, Snapshot] | None = None  # Only the latest can become the base.

    def is_chief(self, client: int) -> bool:
        return core.access(self._handle)[0] == client

    def reserve(self, client: int, options: dict[str, Any]) -> None:
        """Makes the client the chief, and keeps the others out."""
        self._take_over(options)
        self._set(client, max(self._stage(), Stage.STARTING))

    def release(self, client: int, options: dict[str, Any]) -> None:
        """Makes the client the chief, and lets the others in."""
        self._take_over(options)
        self._set(client, Stage.OPEN)

    def open(self, client: int) -> None:
        if self.is_chief(client) and self._stage() == Stage.STARTING:
            self._set(client, Stage.OPEN)

    def ask(self, client: int, method: str, values: list[Any]) -> Any:
        checks.choice("a method", method, sorted(PLAIN))
        return getattr(self._idle(), method)(*values)

    def require_load(self, client: int, message: str) -> None:
        self._idle().require_load(message)
        if message or self._stage() == Stage.UNLOADED:
            self._set(client, Stage.UNLOADED if message else Stage.STARTING)

    def mark_interrupted(self, client: int, empty: bool) -> None:
        self._idle().mark_interrupted(empty)
        self._set(client, Stage.UNLOADED)

    def begin_snapshot(self, client: int, token: str, since: str, timeout_secs: float) -> Any:
        with contextlib.ExitStack() as resources, self._idle().snapshot(since) as held:
            header = Header.of(held, self._options["dim"])
            snapshot = self._detached(held, header, resources)
            resources.callback(snapshot.close)
            self._transfers[token] = _Transfer(snapshot, resources.pop_all(), timeout_secs)
        self._latest = token, snapshot
        self._renew(token)
        return {"header": header.to_json(), "incremental": held.incremental}

    def read(self, client: int, token: str, group: str, chunk_rows: int) -> Chunk:
        """The next chunk of one of `Snapshot`'s groups, which has no arrays at the end."""
        transfer = self._renew(token)
        groups = ("rows", "waiting", "removed", "removed_waiting", "accumulated")
        if checks.choice("a group", group, groups) not in transfer.readers:
            transfer.readers[group] = getattr(transfer.target, group)(chunk_rows)
        chunk: Any = next(transfer.readers[group], {})
        return chunk if isinstance(chunk, dict) else {"ids": chunk}

    def commit_snapshot(self, client: int, token: str, base: str) -> None:
        if self._latest is not None and self._latest[0] == token:
            (_, snapshot), self._latest = self._latest, None
            snapshot.commit(base)

    def begin_restore(
        self, client: int, token: str, progress: dict[str, Any], base: str, timeout_secs: float
    ) -> None:
        self.end_all()
        before, resources = self._stage(), contextlib.ExitStack()
        self._set(client, Stage.LOADING)
        try:
            restore = resources.enter_context(self._contents.restore(Progress(**progress), base))
        except BaseException:  # Nothing has changed.
            self._set(client, before)
            raise
        self._transfers[token] = _Transfer(restore, resources, timeout_secs, before)
        self._renew(token)

    def put(self, client: int, token: str, group: str, chunk: Chunk) -> None:
        checks.choice("a group", group, ("rows", "waiting", "accumulated"))
        getattr(self._renew(token).target, f"put_{group}")(chunk)

    def commit_restore(self, client: int, token: str) -> None:
        self._renew(token)
        transfer = self._forget(token)
        self._set(client, Stage.UNLOADED)  # In case the commit fails.
        transfer.resources.close()
        self._set(client, Stage.OPEN if transfer.stage_before == Stage.OPEN else Stage.STARTING)

    def end(self, client: int, token: str, reason: str = "") -> None:
        """Frees a snapshot, or gives up a restore. A `reason` makes any use of that shard fail."""
        if token in self._transfers:
            transfer = self._forget(token)
            with contextlib.suppress(_Failure), transfer.resources:
                raise _Failure(reason)  # Or the restore would be committed.
            if transfer.stage_before is not None:
                self._set(client, Stage.UNLOADED)
                if reason:
                    self._contents.require_load(reason)

    def end_all(self) -> None:
        self._latest = None
        for token in list(self._transfers):
            self.end(0, token, _ABANDONED)

    def _stage(self) -> Stage:
        return Stage(core.access(self._handle)[1])

    def _set(self, chief: int, stage: Stage) -> None:
        core.set_access(self._handle, chief, stage)

    def _idle(self) -> IndexContents:
        if self._stage() == Stage.LOADING:
            raise _Failure("the chief is loading it; try again once it has", tf.errors.ABORTED)
        return self._contents

    def _take_over(self, options: dict[str, Any]) -> None:
        own = self._options
        changes = [
            f"{key} {own.get(key)} (not {new})"
            for key, new in options.items()
            if own.get(key) != new
        ]
        if changes:
            raise _Failure(
                f"a parameter server still has it from an earlier job, with {', '.join(changes)}; "
                "restart the servers"
            )
        self.end_all()

    def _detached(
        self, held: Snapshot, header: Header, resources: contextlib.ExitStack
    ) -> Snapshot:
        """A copy-on-write snapshot, or a copy in a file if that could exhaust the memory."""
        folder = self._options["folder"] if self._options["disk_capacity"] else None
        if folder is None:
            with contextlib.suppress(tf.errors.ResourceExhaustedError):
                core.require_memory(sum(layout.nbytes for layout in header.arrays().values()))
                return held.detach()
        file = resources.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        chunks = held.rows(chunk_length(header, "rows", GROUPS["rows"]))
        sizes = [file.write(encoding.encode(None, chunk)) for chunk in chunks]
        file.seek(0)
        return DetachedSnapshot(held, lambda _: (encoding.decode(file.read(n))[1] for n in sizes))

    def _renew(self, token: str) -> _Transfer:
        """Gives the client `timeout_secs` for its next request."""
        transfer = self._transfers.get(token)
        if transfer is None:
            raise _Failure(
                "a parameter server has ended its save or load, as another task has loaded the "
                "table since, or this one was silent for over timeout_secs; raise timeout_secs"
            )

        def expire() -> None:
            with self.lock:
                if transfer.timer is timer:
                    self.end(0, token, _ABANDONED)

        if transfer.timer is not None:
            transfer.timer.cancel()
        timer = transfer.timer = threading.Timer(transfer.timeout_secs, expire)
        timer.daemon = True
        timer.start()
        return transfer

    def _forget(self, token: str) -> _Transfer:
        transfer = self._transfers.pop(token)
        if transfer.timer is not None:
            transfer.timer.cancel()
        transfer.timer = None
        transfer.readers.clear()
        return transfer


_shards: dict[int, ServedShard] = {}


def _start(handle: int, client: int, name: str, options: dict[str, Any]) -> None:
    core.set_access(handle, client, Stage.STARTING)
    _shards[handle] = ServedShard(handle, name, options)


def _retire(handle: int, client: int) -> None:
    """Frees the shard, if there is one, and what is left of those whose variables have gone."""
    for each in list(_shards):
        shard = _shards.pop(each, None) if each == handle or not core.has_shard(each) else None
        if shard is not None:
            with shard.lock, contextlib.suppress(tf.errors.FailedPreconditionError):
                shard.end_all()
            core.retire(each)


_WITHOUT_A_SHARD: dict[str, Callable[..., None]] = {"start": _start, "retire": _retire}
_COMMANDS = {name for name in vars(ServedShard) if name[0] != "_"} - {"end_all"}


def answer(handle: int, request: bytes) -> tuple[int, bytes]:
    """Gives 0 and the reply, or TensorFlow's code of an error and its message."""
    shard = _shards.get(handle)
    try:
        fields, chunk = encoding.decode(request)
        client, command = fields["client"], fields["command"]
        arguments = {**fields["arguments"], **({"chunk": chunk} if chunk else {})}
        if command in _WITHOUT_A_SHARD:
            _WITHOUT_A_SHARD[command](handle, client, **arguments)
            return 0, b""
        checks.choice("a command", command, sorted(_COMMANDS))
        if shard is None:
            raise _Failure(
                f"no table has the handle {handle} on this parameter server: the server was "
                "restarted, or another task has initialized the table anew"
            )
        with shard.lock:
            result = getattr(shard, command)(client, **arguments)
        return 0, encoding.encode(None, result) if command == "read" else encoding.encode(result)
    except (_Failure, tf.errors.OpError) as error:
        code, message = error.error_code, error.message
    except (OSError, MemoryError) as error:
        code, message = tf.errors.RESOURCE_EXHAUSTED, f"on a parameter server: {error!r}"
    except Exception as error:
        code, message = tf.errors.INVALID_ARGUMENT, f"a parameter server cannot answer: {error!r}"
    about = "" if shard is None or message.startswith(shard.about) else shard.about
    return int(code), (about + message).encode(errors="backslashreplace")
