"""The one way in which every saver, hook and callback saves and loads a step."""

from __future__ import annotations

import collections
from concurrent.futures import Future
from typing import Any, Callable, Collection, NamedTuple, Sequence, TypeVar

import tensorflow.compat.v1 as tf

from mxrec.checkpoint.coordination import collective, ordering_lock
from mxrec.checkpoint.dense.interface import DenseReader, DenseWriter
from mxrec.checkpoint.load.loading import Loading
from mxrec.checkpoint.load.matching import Matching
from mxrec.checkpoint.save.saving import Saving
from mxrec.config import checks
from mxrec.embedding.table.shards import check_session, live_contents
from mxrec.embedding.table.table import StaticEmbTable, inner_of
from mxrec.format import manifest
from mxrec.format.folder import Folder, check_step
from mxrec.format.opening import Place

T = TypeVar("T")


class SaveRequest(NamedTuple):
    """One save.

    Attributes:
      incremental: whether to store deltas. By default `full_every` decides.
      spared: the tables that this save must not evict from.
      wait: if false, the files are written in the background.
    """

    path: Any
    step: Any
    dense: DenseWriter = DenseWriter()
    incremental: bool | None = None
    spared: Collection[StaticEmbTable] = ()
    wait: bool = True


class LoadRequest(NamedTuple):
    """One load.

    Attributes:
      path: a folder, or the prefix of one of TensorFlow's checkpoints.
      step: by default, the latest.
      resuming: false for a warm start, whose checkpoint is no base for deltas.
    """

    path: Any
    matching: Matching
    step: Any = None
    dense: DenseReader = DenseReader()
    resuming: bool = True


class CheckpointManager:
    """Saves and loads tables, with the model's dense weights if it is given any.

    Both calls are collective. Each takes a function that makes the request, so that an argument
    which is wrong on one rank raises on all of them.

    Args:
      evict_just_loaded: whether a save evicts from a table that has had no training lookup since it
        was loaded. A saver that saves by itself must not: no row has had a chance to be warm.
      The others are those of the public savers.

    Attributes:
      matching: how its loads meet a checkpoint of a model that has changed.
    """

    def __init__(
        self,
        *,
        max_to_keep: Any = None,
        full_every: Any = 1,
        evict: Any = True,
        evict_just_loaded: bool = False,
        missing: Any = "error",
        rename: Any = None,
        optimizer_state: Any = "load",
        on_overflow: Any = "error",
    ) -> None:
        if max_to_keep is not None:
            max_to_keep = checks.integer("max_to_keep", max_to_keep, 1, manifest.MOST_STEP)
        self._max_to_keep = max_to_keep
        self._full_every = checks.integer("full_every", full_every, 1, checks.INT64_MAX)
        self._evict = checks.boolean("evict", evict)
        self._evict_just_loaded = evict_just_loaded
        self._saves = 0  # Since the last load.
        self.matching = Matching.of_saver(missing, rename, optimizer_state, on_overflow)

    def save(
        self, tables: Sequence[StaticEmbTable], sess: Any, make_request: Callable[[], SaveRequest]
    ) -> Future[None] | None:
        """Stores one step. Gives the future of the write, if the request says not to wait."""

        def prepare() -> tuple[Saving, dict[str, Any]]:
            request = make_request()
            folder, incremental = Folder(request.path), request.incremental
            if incremental is None:
                incremental = self._saves % self._full_every != 0
            evicted = [t.name for t in tables if self._evict and t not in request.spared]
            inner = [inner_of(table) for table in tables]
            saving = Saving(
                list(zip(inner, live_contents(inner, sess))),
                # A program may change its working folder while the write goes on.
                folder if request.wait else Folder(folder.fs.absolute(folder.path)),
                check_step(request.step),
                request.dense,
                incremental,
                evicted,
                self._evict_just_loaded,
                self._max_to_keep,
                request.wait,
            )
            return saving, {
                "global_step": saving.step,
                "the checkpoint": request.dense.name,
                "incremental": incremental,
                "evict": evicted,
                "wait": request.wait,
            }

        with ordering_lock.held(saving=True):
            future = _agree("save", tables, sess, prepare).run()
            self._saves += 1
        return future

    def load(
        self, tables: Sequence[StaticEmbTable], sess: Any, make_request: Callable[[], LoadRequest]
    ) -> int:
        """Replaces the tables' contents and the dense weights, and gives the step."""

        def prepare() -> tuple[Loading, dict[str, Any]]:
            path, matching, step, dense, resuming = make_request()
            Place(path)
            step = None if step is None else check_step(step)
            matching.check_names([table.name for table in tables])
            loading = Loading(tables, sess, path, step, matching, dense, resuming)
            return loading, {
                "global_step": step,
                "the checkpoint": dense.name,
                **matching.arguments(),
            }

        with ordering_lock.held(saving=False):
            step = _agree("load", tables, sess, prepare).run()
            self._saves = 0
        return step


def check_tables(emb_tables: Any) -> list[StaticEmbTable]:
    """The tables in the order in which they are stored."""
    if not isinstance(emb_tables, (list, tuple)) or not emb_tables:
        raise checks.refuse("emb_tables", "a non-empty list of tables", emb_tables)
    for table in emb_tables:
        inner_of(table, "each of emb_tables")
    tables = sorted(set(emb_tables), key=lambda table: table.name)
    ((name, uses),) = collections.Counter(table.name for table in tables).most_common(1)
    if uses > 1:
        raise ValueError(f'emb_tables must differ in name, got {uses} tables named "{name}"')
    return tables


def _agree(
    call: str,
    tables: Sequence[StaticEmbTable],
    sess: tf.Session | None,
    prepare: Callable[[], tuple[T, dict[str, Any]]],
) -> T:
    """Gives what `prepare` makes, if the arguments that it lists are the same on all ranks."""
    prepared: list[T] = []

    def arguments() -> dict[str, Any]:
        inner = [inner_of(table) for table in tables]
        for table in inner:
            check_session(table, sess)
        described = [
            f"{spec.name} ({spec.distribution_strategy}, dimension {spec.dimension}, "
            f"max_cold_secs {spec.max_cold_secs})"
            for spec in (table.spec for table in inner)
        ]
        made, listed = prepare()
        prepared.append(made)
        return {"the call": call, "emb_tables": described, **listed}

    collective.agree("checkpoint: checking the arguments", arguments)
    return prepared[0]
