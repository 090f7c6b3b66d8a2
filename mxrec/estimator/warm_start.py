"""Applies `WarmStartSettings` to tables, as if each were a trainable variable of its name."""

from __future__ import annotations

import functools
import os
import re
import time
from typing import Any, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec.checkpoint import packing
from mxrec.checkpoint.coordination import turns
from mxrec.checkpoint.format.header import FORMAT, GROUPS, Header
from mxrec.checkpoint.load.all_ranks import Loading
from mxrec.checkpoint.load.matching import Matching
from mxrec.distributed import lockstep
from mxrec.runtime import checks
from mxrec.serving.frozen import variable_names
from mxrec.specs.contents import NO_PROGRESS
from mxrec.table.table import StaticEmbTable, inner_of


class WarmStart:
    """The part of some settings that is about tables.

    Attributes:
      rest: the settings for the ordinary variables.
    """

    def __init__(self, settings: Any, tables: Sequence[StaticEmbTable], own: Matching) -> None:
        """`own` is what the estimator was told of missing and renamed tables."""
        names = {table.name for table in tables}
        for name in names.intersection(settings.var_name_to_vocab_info or ()):
            raise ValueError(
                f"{checks.about(name)}it is keyed by raw ids and has no vocabulary, so leave it "
                "out of var_name_to_vocab_info"
            )
        chosen = settings.vars_to_warm_start
        # A string picks among trainable variables, and a list among all, optimizers' included.
        self._keep_state = isinstance(chosen, list)
        patterns = [p for p in (chosen if self._keep_state else [chosen]) if isinstance(p, str)]
        self._tables = [t for t in tables if any(re.match(p, t.name) for p in patterns)]

        renamed = dict(settings.var_name_to_prev_var_name or {})
        self._renamed = {t.name: renamed.pop(t.name) for t in self._tables if t.name in renamed}
        self._own = own
        self._prefix = lockstep.on_first(
            "warm start: finding the checkpoint", lambda: _prefix(settings.ckpt_to_initialize_from)
        )
        self.rest = settings._replace(
            ckpt_to_initialize_from=self._prefix, var_name_to_prev_var_name=renamed
        )

    def run(self, sess: tf.Session) -> None:
        """Collective. A table that cannot be trained is taken only if the checkpoint has it."""
        if not self._tables:
            return
        stored = {name for name, _ in tf.train.list_variables(self._prefix)}
        is_export = any(re.fullmatch(variable_names(".+")[0], name) for name in stored)
        for trainable, missing in ((True, self._own.missing), (False, "empty")):
            tables = [t for t in self._tables if inner_of(t).spec.trainable == trainable]
            if is_export:
                for table in tables:
                    read = functools.partial(self._from_export, table, sess, stored, missing)
                    lockstep.together("warm start: reading the export", read)
            elif tables:
                matching = Matching(missing, self._renamed, self._own.formerly if trainable else {})
                with turns.turn(saving=False):
                    Loading(
                        tables, sess, self._prefix, None, matching, self._keep_state, resuming=False
                    ).run()

    def _from_export(
        self, table: StaticEmbTable, sess: tf.Session, stored: set[str], missing: str
    ) -> None:
        """An export has ids and rows alone, so the rest starts anew."""
        name = self._renamed.get(table.name, table.name)
        if name == table.name and variable_names(name)[0] not in stored:
            name = self._own.formerly.get(name, name)
        of_ids, of_rows = variable_names(name)
        if of_ids not in stored:
            if missing == "empty" and name == table.name:
                return
            raise ValueError(
                f'{checks.about(table.name)}the export {self._prefix} has no table "{name}"; leave '
                'it out of vars_to_warm_start, or pass missing="empty"'
            )
        ids = tf.train.load_variable(self._prefix, of_ids)[:-1]
        rows = tf.train.load_variable(self._prefix, of_rows)[: len(ids)]
        lengths = {**dict.fromkeys(GROUPS, 0), "rows": len(ids)}
        header = Header(rows.shape[1], len(ids), NO_PROGRESS, lengths)
        arrays = {name: np.zeros(shape, dtype) for name, (dtype, shape) in header.arrays().items()}
        times = np.full(len(ids), time.time(), np.int64)
        arrays.update({"rows.ids": ids, "rows.values": rows, "rows.times": times})
        shard = {"format": FORMAT, **header.to_json()}, arrays
        packing.unpack(table, [shard], f"the export {self._prefix}", sess)()


def _prefix(source: Any) -> str:
    path = os.fsdecode(source)
    return (os.path.isdir(path) and tf.train.latest_checkpoint(path)) or path
