"""The course of an export: all ranks give their shards, and rank 0 writes the model whole."""

from __future__ import annotations

import abc
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec.checkpoint import signals
from mxrec.checkpoint.coordination import sharing
from mxrec.distributed import lockstep
from mxrec.runtime import checks
from mxrec.serving.frozen import merge_shards, write_shard
from mxrec.table.shards import live_contents
from mxrec.table.table import InnerTable


class Servable(abc.ABC):
    """A model that has been checked and rewritten, and lacks only its tables' contents."""

    tables: list[InnerTable]

    @abc.abstractmethod
    def write(self, path: str, contents: Callable[[InnerTable], Sequence[np.ndarray]]) -> None:
        """Writes the SavedModel. `contents` gives the values of a table's frozen variables."""


def publish(export_dir: Any, sess: tf.Session | None, prepare: Callable[[], Servable]) -> None:
    """Collective. The folder appears complete or not at all, since servers watch for it."""
    prepared: list[tuple[Path, Servable]] = []

    def check() -> dict[str, Any]:
        target = Path(os.path.realpath(checks.path("export_dir", export_dir)))
        if target.exists() and not (target.is_dir() and not any(target.iterdir())):
            raise checks.refuse("export_dir", "a new or empty folder", os.fspath(export_dir))
        prepared.append((target, prepare()))
        return {"the exported tables": [table.spec.name for table in prepared[0][1].tables]}

    lockstep.agree("export: arguments", check)
    target, model = prepared[0]

    def make_workspace() -> str:
        target.parent.mkdir(parents=True, exist_ok=True)
        made = tempfile.mkdtemp(prefix=".mxrec-export-", dir=target.parent)
        for index in range(len(model.tables)):
            os.mkdir(os.path.join(made, str(index)))
        return made

    workspace = Path(lockstep.on_first("export: workspace", make_workspace))
    folders = {table: workspace / str(index) for index, table in enumerate(model.tables)}

    def write_shards() -> None:
        sharing.require(str(workspace), workspace.name)
        with signals.deferred():
            for table, contents in zip(model.tables, live_contents(model.tables, sess)):
                write_shard(table, contents, folders[table])

    def write_model() -> None:
        for folder in folders.values():
            sharing.look_again(folder / "shards")
        model.write(str(workspace / "model"), lambda table: merge_shards(table, folders[table]))
        os.replace(workspace / "model", target)

    try:
        lockstep.together("export: shards", write_shards)
        lockstep.on_first("export: model", write_model)
        sharing.look_again(target)  # This host has been told that it is not there.
    finally:
        if lockstep.is_first():
            shutil.rmtree(workspace, ignore_errors=True)
