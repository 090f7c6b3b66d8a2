"""Makes an export appear complete, since servers watch its parent folder for new versions.

It is made in a hidden folder beside its target. On a local disk it is then renamed. A store cannot
rename, so there it is copied on the server's side, which takes far less time than the upload did.
Each export first clears away what killed ones have left.
"""

from __future__ import annotations

import abc
import contextlib
import os
import re
import secrets
import tempfile
import time
from typing import Iterator

import xxhash

from mxrec.config import checks
from mxrec.io import client, connection, overlap, paths, trees
from mxrec.io.failures import or_warn

# A server loads no export without one of these, so they arrive last.
GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")

_HIDDEN = ".mxrec-export-"
# At a URL, the name holds the digest of the target's name, and the time at which the export began.
_HIDDEN_AT_URL = re.compile(rf"{re.escape(_HIDDEN)}([0-9a-f]{{16}})-([0-9]+)-[0-9a-f]{{16}}")
# No lock tells there whether an export to another target is still under way.
_LONGEST_EXPORT_SECS = 24 * 3600


class Stage(abc.ABC):
    """Where an export is made.

    Attributes:
      scratch: a local folder for temporary files.
      shared: a folder beside the target, in which other ranks can leave files.
      model: a local path that does not exist yet, at which to write the SavedModel.
    """

    scratch: str
    shared: str

    def __init__(self, target: str) -> None:
        self._target, self._fs = target, paths.file_system(target)
        self._parent = target if paths.is_root(target) else os.path.dirname(target)

    @property
    def model(self) -> str:
        return os.path.join(self.scratch, "model")

    def is_free(self) -> bool:
        if not self._fs.is_folder(self._target):
            return not self._fs.exists(self._target)
        return all(name.startswith(_HIDDEN) for name in self._fs.names_in(self._target))

    @abc.abstractmethod
    def open(self, stack: contextlib.ExitStack) -> None:
        """Clears leftovers away, and makes the folders for as long as `stack` lasts."""

    @abc.abstractmethod
    def gather(self) -> None:
        """Brings what other ranks have left in `shared` into `scratch`."""

    @abc.abstractmethod
    def commit(self) -> None: ...


class _LocalStage(Stage):
    """An export locks a file beside its hidden folder, so a folder without a lock is a leftover."""

    def open(self, stack: contextlib.ExitStack) -> None:
        self._fs.make_folder(self._parent)
        names = {re.sub(r"\.lock\Z", "", name) for name in self._fs.names_in(self._parent)}
        for folder in (os.path.join(self._parent, n) for n in names if n.startswith(_HIDDEN)):
            with or_warn(f"remove {folder}"), self._fs.locked(f"{folder}.lock", 0) as is_left:
                if is_left:
                    self._fs.remove_tree(folder)
        self.scratch = self.shared = os.path.join(self._parent, _HIDDEN + secrets.token_hex(8))
        stack.enter_context(self._fs.locked(f"{self.scratch}.lock", 60))
        os.mkdir(self.scratch)
        stack.callback(self._close)
        # On a file system without locks, another export may take the folder for a leftover.
        self._claim = os.path.join(self.scratch, "claim")
        self._fs.write(self._claim, b"")

    def gather(self) -> None:
        self._fs.refresh(self.model)

    def commit(self) -> None:
        for folder, _, names in os.walk(self.model):
            for path in [*(os.path.join(folder, name) for name in names), folder]:
                self._fs.sync(path)
        os.stat(self._claim)
        os.replace(self.model, self._target)
        self._fs.sync(self._parent)

    def _close(self) -> None:
        with or_warn(f"remove {self.scratch}"):
            self._fs.remove_tree(self.scratch)


class _UrlStage(Stage):
    """The file `target` in a hidden folder says that the copy has begun, and where to."""

    def __init__(self, target: str) -> None:
        super().__init__(target)
        self._name = target[len(self._parent) + 1 :]
        self._digest = xxhash.xxh3_64(os.fsencode(self._name)).hexdigest()

    def _leftovers(self) -> Iterator[str]:
        for match in map(_HIDDEN_AT_URL.fullmatch, self._fs.names_in(self._parent)):
            if match and (
                match[1] == self._digest or int(match[2]) < time.time() - _LONGEST_EXPORT_SECS
            ):
                yield f"{self._parent}/{match[0]}"

    def _half_copied(self, hidden: str) -> str | None:
        """The target that an export has begun to copy to, unless it got to the end."""
        try:
            name = os.fsdecode(self._fs.read(f"{hidden}/target"))
        except FileNotFoundError:
            return None
        target = f"{self._parent}/{name}".rstrip("/")
        if "/" in name or name == ".." or set(self._fs.names_in(target)) & set(GRAPH_FILES):
            return None
        return target

    def _clear(self, hidden: str) -> None:
        target = self._half_copied(hidden)
        if target is not None:
            copied = client.files_under(f"{hidden}/model")
            for name in {name.partition("/")[0] for name in copied}:
                self._fs.remove_tree(f"{target}/{name}")
            left = self._fs.names_in(target)
            self._fs.remove(*(f"{target}/{name}" for name in left if name.endswith(".pending")))
            if not self._fs.names_in(target):
                self._fs.remove_empty_folder(target)
        self._fs.remove(f"{hidden}/target")
        self._fs.remove_tree(hidden)

    def is_free(self) -> bool:
        return super().is_free() or self._target in map(self._half_copied, self._leftovers())

    def open(self, stack: contextlib.ExitStack) -> None:
        for hidden in list(self._leftovers()):
            with or_warn(f"remove {hidden}"):
                self._clear(hidden)
        name = f"{_HIDDEN}{self._digest}-{int(time.time())}-{secrets.token_hex(8)}"
        self._hidden = f"{self._parent}/{name}"
        self.shared = f"{self._hidden}/shards"
        self.scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="mxrec-"))
        stack.callback(self._close)

    def gather(self) -> None:
        trees.download(self.shared, self.scratch)

    def commit(self) -> None:
        trees.upload(self.model, f"{self._hidden}/model")
        if not super().is_free():
            raise _taken(self._target)
        self._fs.write(f"{self._hidden}/target", os.fsencode(self._name))
        names = trees.files_in(self.model)
        for is_graph in (False, True):
            overlap.for_each(
                [name for name in names if (name in GRAPH_FILES) == is_graph],
                lambda name: self._fs.copy(
                    f"{self._hidden}/model/{name}", f"{self._target}/{name}"
                ),
                client.REQUESTS,
            )

    def _close(self) -> None:
        with or_warn(f"remove {self._hidden}"), connection.impatient():
            self._clear(self._hidden)


def _stage(target: str) -> Stage:
    fs = paths.file_system(target)
    return (_LocalStage if fs.is_local else _UrlStage)(fs.resolve(target))


def _taken(target: str) -> ValueError:
    return checks.refuse("export_dir", "a new or empty folder", target)


def is_free(target: str) -> bool:
    """Whether it is absent, empty, or holds only part of an export that was killed."""
    return _stage(target).is_free()


def require_free(target: str) -> None:
    if not is_free(target):
        raise _taken(target)


def is_hidden(name: str) -> bool:
    """Whether it is the name of a folder in which an export is being made, or was when killed."""
    return name.startswith(_HIDDEN) and not name.endswith(".lock")


def remove_hidden(hidden: str, timeout_secs: float) -> bool:
    """Removes such a folder, with what it has copied of its export.

    On a disk it first waits for that export, and gives False if it has not ended in time. At a URL
    the caller must know that it has.
    """
    fs = paths.file_system(hidden)
    with fs.locked(f"{hidden}.lock", timeout_secs) as has_ended:
        if has_ended and fs.is_local:
            fs.remove_tree(hidden)
        elif has_ended:
            _UrlStage(hidden)._clear(hidden)
    return has_ended


@contextlib.contextmanager
def scratch_beside(path: str) -> Iterator[str]:
    """A hidden folder beside a local path. If the process is killed, the next one removes it."""
    stage = _stage(path)
    with contextlib.ExitStack() as stack:
        stage.open(stack)
        os.mkdir(stage.model)
        yield stage.model


@contextlib.contextmanager
def staged(target: str) -> Iterator[Stage]:
    """A scope that writes a SavedModel at `model`. If the scope ends well, that is at `target`."""
    stage = _stage(target)
    with contextlib.ExitStack() as stack:
        stage.open(stack)
        yield stage
        stage.commit()
