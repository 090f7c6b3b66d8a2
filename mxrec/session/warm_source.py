"""Loads a warm start's tables from a checkpoint or from an export."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
import weakref
from typing import Any, Collection, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec.checkpoint import packing
from mxrec.checkpoint.dense import state_file
from mxrec.checkpoint.dense.variables import has_tables
from mxrec.checkpoint.load.matching import Matching, State
from mxrec.checkpoint.load.unloaded import require_load
from mxrec.checkpoint.manager import CheckpointManager, LoadRequest
from mxrec.config import checks
from mxrec.embedding.table.shards import initialized_contents
from mxrec.embedding.table.table import StaticEmbTable, inner_of
from mxrec.format import prefixes
from mxrec.format.contents import NO_PROGRESS
from mxrec.format.header import FORMAT, GROUPS, Header
from mxrec.io import paths, trees
from mxrec.runtime.ranks import lockstep
from mxrec.serving import layouts

_LOG = logging.getLogger("mxrec")


class WarmSource:
    """What one call of `tf.train.warm_start` or `init_from_checkpoint` takes tables from.

    Args:
      source: a checkpoint, its folder or an export.
      matching: its `rename` is the call's, and the rest is the Estimator's.
      with_state: the tables whose optimizer state is taken too.

    Attributes:
      local: the prefix at which TensorFlow can read the variables.
    """

    def __init__(
        self, source: Any, matching: Matching, with_state: Collection[StaticEmbTable]
    ) -> None:
        self._matching, self._with_state = matching, with_state
        self._prefix = self.local = _prefix(source)
        if is_at_url(self._prefix):
            stack = contextlib.ExitStack()
            weakref.finalize(self, stack.close)
            self.local = stack.enter_context(trees.local_prefix(self._prefix))

    def load(self, tables: Sequence[StaticEmbTable], sess: tf.Session) -> None:
        """Collective. A table that cannot be trained is taken only if the source has it."""
        kinds: dict[tuple[bool, bool], list[StaticEmbTable]] = {}
        for table in tables:
            kind = inner_of(table).spec.trainable, table in self._with_state
            kinds.setdefault(kind, []).append(table)
        own = self._matching
        for (trainable, with_state), chosen in kinds.items():
            names = [table.name for table in chosen]
            matching = Matching(
                own.missing if trainable else "empty",
                {name: own.rename[name] for name in names if name in own.rename},
                {name: own.formerly[name] for name in names if name in own.formerly},
                own.state if with_state else State.RESET,
                own.on_overflow,
            )
            self._load(chosen, sess, matching)

    def _load(self, tables: list[StaticEmbTable], sess: tf.Session, matching: Matching) -> None:
        if exported_tables(self.local):
            for table in tables:
                read = functools.partial(self._from_export, table, sess, matching)
                lockstep.together("warm start: reading the export", read)
        elif matching.missing == "unloaded" and not has_tables(self._prefix):
            for table in tables:
                self._leave_unloaded(table, sess)
        else:
            request = LoadRequest(self._prefix, matching, resuming=False)
            CheckpointManager().load(tables, sess, lambda: request)

    def _leave_unloaded(self, table: StaticEmbTable, sess: tf.Session) -> None:
        (contents,) = initialized_contents([inner_of(table)], sess)
        require_load(inner_of(table), contents, self._prefix)

    def _from_export(self, table: StaticEmbTable, sess: tf.Session, matching: Matching) -> None:
        """An export has ids and rows alone, so the rest starts anew."""
        stored = exported_tables(self.local)
        name = matching.rename.get(table.name, table.name)
        if name == table.name and name not in stored:
            name = matching.formerly.get(name, name)
        if name not in stored:
            if matching.missing != "error" and name == table.name:
                if matching.missing == "unloaded":
                    self._leave_unloaded(table, sess)
                return
            advice = 'leave it out of vars_to_warm_start, or pass missing="empty"'
            if name != table.name:
                known = ", ".join(f'"{other}"' for other in stored) or "none"
                advice = f"correct the name that it is given, as the export has {known}"
            raise ValueError(
                f'{checks.about(table.name)}the export {self._prefix} has no table "{name}"; '
                + advice
            )
        if stored[name].quantize and lockstep.is_first():
            _LOG.warning(
                "%sthe export %s has its rows rounded to %s; to start from the exact ones, "
                "warm-start from a checkpoint",
                *(checks.about(table.name), self._prefix, stored[name].quantize),
            )
        load = functools.partial(tf.train.load_variable, self.local)
        ids, rows = layouts.stored_rows(name, stored[name], load)
        lengths = {**dict.fromkeys(GROUPS, 0), "rows": len(ids)}
        header = Header(rows.shape[1], len(ids), NO_PROGRESS, lengths)
        arrays = {name: np.zeros(shape, dtype) for name, (dtype, shape) in header.arrays().items()}
        times = np.full(len(ids), time.time(), np.int64)
        arrays.update({"rows.ids": ids, "rows.values": rows, "rows.times": times})
        shard = {"format": FORMAT, **header.to_json()}, arrays
        packing.unpack(table, [shard], f"the export {self._prefix}", sess)()


def exported_tables(prefix: str) -> dict[str, layouts.Options]:
    """The tables of a checkpoint that is the variables of an export, and none of any other."""
    return layouts.tables_among(name for name, _ in tf.train.list_variables(prefix))


def _prefix(source: Any) -> str:
    path = os.fsdecode(source)
    if not is_at_url(path):
        of_export = os.path.join(path, "variables", "variables")
        fallback = of_export if os.path.isfile(f"{of_export}.index") else path
        return (os.path.isdir(path) and tf.train.latest_checkpoint(path)) or fallback
    path = paths.check("warm_start_from", path)
    for prefix in (path, f"{path}/variables/variables"):
        if prefixes.is_prefix(prefix):
            return prefix
    state = state_file.read(path, None)
    if state is None:
        raise checks.refuse("warm_start_from", "a checkpoint, its folder or an export", path)
    return state.model_checkpoint_path


def is_at_url(source: Any) -> bool:
    """Whether this `warm_start_from`, or these settings, name a URL that fsspec can open.

    Any other is left to TensorFlow, which may have a driver of its own.
    """
    path = os.fsdecode(getattr(source, "ckpt_to_initialize_from", source))
    try:
        return paths.is_url(paths.check("warm_start_from", path))
    except ValueError:
        return False
