"""A session's variables, as a checkpoint of TensorFlow's that is paired with a step of tables.

They are staged under a temporary name. Once the tables are on the disk too, and a pointer ties the
two together (see `prefixes`), they take their own name.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from mxrec.checkpoint.coordination import collective, sharing
from mxrec.checkpoint.dense import state_file
from mxrec.checkpoint.dense.interface import DenseReader, DenseWriter
from mxrec.compat import savers
from mxrec.config import checks
from mxrec.format import prefixes, writing
from mxrec.format.folder import Folder
from mxrec.format.manifest import Manifest, Save
from mxrec.io import connection, paths, trees
from mxrec.io.failures import or_warn
from mxrec.runtime.ranks import drift, lockstep

_STAGED = re.compile(r"mxrec-staged-[0-9a-f]{16}")


def check_prefix(what: str, value: Any) -> str:
    """A path or a URL for `tf.train.Saver`'s files."""
    path = paths.check(what, os.fsdecode(value) if isinstance(value, bytes) else value)
    if set(path) & set("*?[\\"):
        wanted = "free of * ? [ and \\, with which tf.train.Saver saves but cannot restore"
        raise checks.refuse(what, wanted, path)
    return path


def has_tables(prefix: Any) -> bool:
    """Whether a step of tables goes with a checkpoint, whose path may suit TensorFlow alone."""
    try:
        path = check_prefix("save_path", prefix)
    except ValueError:
        return False
    return prefixes.is_prefix(path) and prefixes.tables_of(path) is not None


def global_step_of(sess: tf.Session) -> int | None:
    """None if the graph has none, or if that has no value yet."""
    step = tf.train.get_global_step(sess.graph)
    with contextlib.suppress(tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
        return None if step is None else int(sess.run(step))
    return None


class VariablesWriter(DenseWriter):
    """Writes a saver's variables as the checkpoint `prefix`."""

    paired = True

    def __init__(
        self, saver: tf.train.Saver, sess: tf.Session, prefix: str, state_name: str | None = None
    ) -> None:
        """`state_name` is TensorFlow's file that names the latest checkpoint, if one is kept."""
        self._saver, self._sess = saver, sess
        self.prefix, self.name, self._state_name = prefix, os.path.basename(prefix), state_name
        self.folder = prefixes.folder_of(prefix)
        self.state_path = state_name and os.path.join(self.folder.path, state_name)

    def record(self) -> None:
        """Called once the checkpoint is complete."""

    def check_replicas(self) -> None:
        # A monitored session saves step 0 before a hook can broadcast rank 0's variables.
        if collective.on_first("save: reading the step", lambda: global_step_of(self._sess)) != 0:
            drift.refuse_drift_in_session(self._sess)

    def write_alone(self) -> None:
        self.folder.fs.make_folder(self.folder.path)
        self._write(self.prefix)
        self.record()

    def write(self, folder: Folder, save: Save) -> Any:
        self._write(self._staged(save))
        for ending in self._endings(save):
            folder.fs.sync(self._staged(save) + ending)
        return []

    def _write(self, prefix: str) -> None:
        ops, name = self._saver.saver_def, os.path.basename(prefix)
        # Few builds of TensorFlow can write to a URL, so its files are sent there for it.
        with trees.filling(self.folder.path) as local:
            path = os.path.join(local, name)
            self._sess.run(ops.save_tensor_name, {ops.filename_tensor_name: path})
            if not os.path.exists(f"{path}.index") and getattr(self._sess, "sess_str", None):
                sharing.require_from_servers(f"{path}.index")

    def pair(self, save: Save) -> None:
        folder, fs, staged = self.folder, self.folder.fs, self._staged(save)
        checksum = prefixes.index_checksum(staged)

        def point(prefix: str) -> None:
            path = prefixes.pointer_path(prefix, checksum)
            writing.write_whole(folder, save, path, prefixes.encode_pointer(save))

        point(self.prefix)
        staged_is_latest = False
        if prefixes.index_checksum(self.prefix) not in (None, checksum):
            # A checkpoint's files cannot be replaced in one move, so another must be the latest.
            listed = state_file.listed(folder.path, self._state_name) if self.state_path else []
            if self.state_path and listed and os.path.basename(listed[-1]) == self.name:
                point(staged)
                encoded = state_file.encode(folder.path, [*listed, staged])
                writing.write_whole(folder, save, self.state_path, encoded)
                staged_is_latest = True
            fs.remove(f"{self.prefix}.index")
        for ending in self._endings(save):
            source = staged + ending
            if staged_is_latest:
                fs.copy(source, f"{staged}_copy")
                source = f"{staged}_copy"
                fs.sync(source)
            fs.move(source, self.prefix + ending)
        fs.sync(folder.path)
        self.record()

    def remove_leftovers(self) -> None:
        """Removes staged variables, but for those that a crash has left as the latest."""
        folder, fs = self.folder.path, self.folder.fs
        with or_warn(f"remove leftovers from {folder}"), connection.impatient():
            staged = list(filter(None, map(_STAGED.match, fs.names_in(folder))))
            names = {None, self._state_name} if staged else set()
            listed = {os.path.basename(p) for n in names for p in state_file.listed(folder, n)}
            for match in staged:
                if match[0] not in listed:
                    fs.remove_tree(os.path.join(folder, match.string))

    def _staged(self, save: Save) -> str:
        return os.path.join(self.folder.path, f"mxrec-staged-{save.token}")

    def _endings(self, save: Save) -> list[str]:
        """Those of the staged files. The index comes last, as it makes a checkpoint exist."""
        start = os.path.basename(self._staged(save))
        names = self.folder.fs.names_in(self.folder.path)
        data = [name[len(start) :] for name in names if name.startswith(f"{start}.data-")]
        return [*data, ".index"]


class VariablesReader(DenseReader):
    """Restores the checkpoint `prefix`, by calling `restore` with a local copy of it."""

    def __init__(self, prefix: str, restore: Callable[[str], Any]) -> None:
        self._prefix, self._restore, self.name = prefix, restore, os.path.basename(prefix)
        # It is read before the tables are chosen, so that a save in between is noticed.
        self._checksum = prefixes.index_checksum(prefix)
        if self._checksum is None and lockstep.is_first():
            fs = paths.file_system(prefix)
            finder = "tf.train" if fs.is_local else "mxrec.Saver"
            hint = f"; {finder}.latest_checkpoint gives a folder's newest" * fs.is_folder(prefix)
            raise ValueError(f"there is no checkpoint {prefix}: {prefix}.index is missing{hint}")

    def check(self, folder: Folder, stored: Manifest) -> None:
        prefix = self._prefix
        sharing.require(f"{prefix}.index", shows=lambda: bool(prefixes.index_checksum(prefix)))

    def restore(self) -> bool:
        with trees.local_prefix(self._prefix) as local, savers.variables_only():
            self._restore(local)
        if lockstep.is_first() and prefixes.index_checksum(self._prefix) not in (
            self._checksum,
            None,
        ):
            raise RuntimeError(f"{self._prefix} was replaced while it was read; restore it again")
        return True
