"""What any Estimator needs for its tables besides a saver: read-only lookups, and the export.

A process's first table is made inside the calls that are wrapped here, so these wraps cannot wait
for it. They change nothing for a model that makes no table.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import Any, Callable, ContextManager

import tensorflow.compat.v1 as tf

from mxrec.checkpoint.manager import CheckpointManager
from mxrec.compat import estimator_internals
from mxrec.config import checks
from mxrec.embedding.lookup import modes, reader
from mxrec.embedding.lookup.embeddings import get_sparse_embedding, source_of
from mxrec.embedding.table.table import inner_of
from mxrec.serving.layouts import Options
from mxrec.session import coverage
from mxrec.session.estimator_export import Export
from mxrec.session.saver import Saver, options_of

_PLAIN = Options.checked(False, None)
_thread = threading.local()
_built: weakref.WeakSet[tf.Graph] = weakref.WeakSet()  # The graphs that `_build_model` has seen.


def install() -> None:
    estimator_internals.wrap_estimators(
        _read_input, _build_model, _start_reading, _export_mode, _begin_evaluator
    )


def saver_of(spec: Any) -> Any:
    """The saver that a model has chosen for itself, if any."""
    return spec.scaffold.saver or next(iter(tf.get_collection(tf.GraphKeys.SAVERS)), None)


def check_config(config: Any) -> None:
    strategy = config.train_distribute or config.eval_distribute
    if strategy:
        raise ValueError(
            f"an Estimator with tables cannot use a {type(strategy).__name__}; leave it out of the "
            "RunConfig, and give TF_CONFIG ps tasks or start one process for each rank with mpiexec"
        )
    if config.num_worker_replicas > 1 and not config.num_ps_replicas:
        raise ValueError(
            "with several workers and no parameter server, each would have tables of its own; add "
            "ps tasks to TF_CONFIG, or leave that out and start one process for each rank with "
            "mpiexec"
        )


def _require_servers(graph: tf.Graph) -> None:
    for table in map(inner_of, coverage.tables_in(graph)):
        if not table.servers:
            raise ValueError(
                f"{table.about}TF_CONFIG has ps tasks, but a variable in its place would not go to "
                "them, so each worker would train a table of its own. Make it outside "
                "tf.device(None) and colocation, and leave the RunConfig's device_fn out"
            )


def _scope_of(mode: str) -> ContextManager[None]:
    is_training = mode == tf.estimator.ModeKeys.TRAIN
    return contextlib.nullcontext() if is_training else modes.read_only_by_default()


def _read_input(stock: Callable[..., Any], estimator: Any, args: Any, kwargs: Any) -> Any:
    with _scope_of(args[1] if len(args) > 1 else kwargs["mode"]):
        return stock(*args, **kwargs)


def _build_model(stock: Callable[..., Any], estimator: Any, args: Any, kwargs: Any) -> Any:
    mode = args[2] if len(args) > 2 else kwargs["mode"]
    export = getattr(_thread, "export", None)
    if export is not None and export.estimator is not estimator:
        export = None  # One Estimator may call another's model_fn, as `add_metrics` does.
    if export is not None:
        export.mode = mode
    with _scope_of(mode):
        spec = stock(*args, **kwargs)
    graph = tf.get_default_graph()
    _built.add(graph)
    has_tables = bool(coverage.tables_in(graph))
    if has_tables:
        check_config(estimator.config)
        if mode == tf.estimator.ModeKeys.TRAIN and estimator.config.num_ps_replicas and not export:
            _require_servers(graph)
    if export is None or not (has_tables or export.options != _PLAIN):
        return spec
    own = saver_of(spec) or tf.train.Saver(sharded=True)
    options = options_of(own) if isinstance(own, Saver) else coverage.estimator_options(graph)
    saver = export.saver(own, CheckpointManager(**options).matching, spec.export_outputs)
    return spec._replace(scaffold=tf.train.Scaffold(saver=saver, copy_from_scaffold=spec.scaffold))


def _start_reading(stock: Callable[..., Any], estimator: Any, args: Any, kwargs: Any) -> Any:
    """A `model_fn` that was the first to use mxrec was called before there was any wrap."""
    if tf.get_default_graph() not in _built:
        for source in filter(None, map(source_of, get_sparse_embedding())):
            raise RuntimeError(
                f"{source.table.about}mxrec was first used inside the model_fn, too late to make "
                "its lookups read-only; call mxrec.init() before evaluate or predict"
            )
    return stock(*args, **kwargs)


def _export_mode(stock: Callable[..., None], estimator: Any, args: Any, kwargs: Any) -> None:
    _thread.export = export = Export(estimator, getattr(estimator, "_mxrec_export_options", _PLAIN))
    try:
        with reader.substituting(export.read):
            stock(*args, **kwargs)
    finally:
        del _thread.export
    export.finish(estimator_internals.last_meta_graph(args[0] if args else kwargs["builder"]))


def _begin_evaluator(stock: Callable[[], None], hook: Any, args: Any, kwargs: Any) -> None:
    for table in coverage.tables_in(tf.get_default_graph()):
        raise ValueError(
            f"{checks.about(table.name)}InMemoryEvaluatorHook copies only variables, so it would "
            "evaluate without its rows; use tf.estimator.train_and_evaluate"
        )
    stock()
