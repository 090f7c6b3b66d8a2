"""Makes stock optimizers treat a table of a session's graph as they treat a variable.

Three wraps do that, from the outside in:

- `minimize` adds the tables to the default `var_list`, and puts those of feature columns in the
  place of their proxies in any other. So does `get_updates`, which is Keras's `minimize`.
- The outermost `apply_gradients`, of whatever class, looks after the ranks and guards the update
  against a table that has no optimizer.
- The base class's `apply_gradients` trains the rows whose gradients have come through to it.

`compute_gradients` adds no table, as programs all-reduce whatever it gives. But a program may apply
gradients with its own assignments, so `tf.gradients` for variables alone is guarded too.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import threading
from typing import Any, Callable, Iterator, Sequence

import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.compat import legacy_optimizers, optimizers
from mxrec.embedding.lookup import taps
from mxrec.embedding.lookup.embeddings import LOCAL_EMBEDDING_COLLECTION, source_of
from mxrec.embedding.optimizers import claims, gradients, norms, proxied, restarts, trials
from mxrec.embedding.optimizers.base import SparseOptimizer
from mxrec.embedding.optimizers.gradients import Pair
from mxrec.embedding.optimizers.stock_rules import Trainer, Trainers
from mxrec.embedding.table import proxies
from mxrec.embedding.table.registry import EMBEDDING_TABLE_COLLECTION
from mxrec.embedding.table.sets import update_tables
from mxrec.embedding.table.table import InnerTable
from mxrec.runtime import state
from mxrec.runtime.ancestry import ancestors, descendants
from mxrec.runtime.ascend import branching
from mxrec.runtime.op_types import PROXY_VARIABLE
from mxrec.runtime.ranks import drift, minimizing

_UNTRAINED = (
    "variables are trained, but no optimizer trains its rows. Call minimize(loss) without a "
    "var_list, or add the tensors of mxrec.get_sparse_embedding() to the variables whose gradients "
    "you apply. To freeze the rows, pass trainable=False to the table, or training=False to the "
    "lookup"
)


@dataclasses.dataclass
class _Call:
    """A call of `minimize` or `apply_gradients` that is under way."""

    sums_over_ranks: bool = False
    has_chosen: bool = False  # Whether `minimize` has chosen the tables.
    by_proxy: set[InnerTable] = dataclasses.field(default_factory=set)  # If it had a `var_list`.
    by_default: set[InnerTable] = dataclasses.field(default_factory=set)
    refusals: dict[InnerTable, str] = dataclasses.field(default_factory=dict)
    is_applying: bool = False

    @property
    def chooses(self) -> bool:
        return self.has_chosen or bool(self.by_proxy)


class _Thread(threading.local):
    call: _Call | None = None


_thread = _Thread()


@functools.lru_cache(maxsize=None)
def install() -> None:
    optimizers.wrap_optimizers(_minimize, _apply, _apply_in_base_class, _get_updates, _apply_keras)
    optimizers.wrap_norms(norms.global_norm, norms.clip_by_norm)
    optimizers.wrap_gradients(_gradients)
    restarts.install()


@contextlib.contextmanager
def _calling(call: _Call) -> Iterator[None]:
    outer, _thread.call = _thread.call, call
    try:
        yield
    finally:
        _thread.call = outer


def _graph_with_tables(values: Sequence[Any]) -> tf.Graph | None:
    """The graph in which the values' ops are built, if it is a session's and has a table."""
    if tf.executing_eagerly() or not state.is_started():
        return None
    graph = tf.get_default_graph()
    if not graph.building_function:
        tensors = (each for each in values if isinstance(each, tf.Tensor))
        graph = next((each.graph for each in tensors if hasattr(each, "graph")), graph)
    return graph if graph.get_collection(EMBEDDING_TABLE_COLLECTION) else None


def _lookups() -> dict[InnerTable, list[tf.Tensor]]:
    tables: dict[InnerTable, list[tf.Tensor]] = {}
    for source in filter(None, map(source_of, tf.get_collection(LOCAL_EMBEDDING_COLLECTION))):
        tables.setdefault(source.table, []).append(source.embedding)
    return tables


def _minimize(minimize: Callable[..., Any], optimizer: Any, args: Any, kwargs: Any) -> Any:
    given = inspect.signature(minimize).bind(*args, **kwargs).arguments
    graph = _graph_with_tables([given["loss"]])
    if graph is None or trials.is_rehearsing():
        return minimize(*args, **kwargs)
    loss, listed = given["loss"], given.get("var_list")
    call = _Call(has_chosen=listed is None and not callable(loss))
    if listed is not None and not callable(loss):
        call.by_proxy = proxied.tables_in(graph, listed)
    if call.has_chosen or call.by_proxy or state.current().size > 1:
        manner = trials.manner_of(optimizer, (tf.train.Optimizer, SparseOptimizer))
        call.sums_over_ranks = state.current().size > 1 and not manner.may_reduce
    with graph.as_default(), _calling(call):
        embeddings = _choose(call, optimizer, manner, loss) if call.chooses else []
        if embeddings:
            variables = optimizers.default_variables() if listed is None else listed
            given["var_list"] = proxied.with_embeddings(graph, variables, embeddings)
        return minimize(**given)


def _get_updates(get_updates: Callable[..., Any], optimizer: Any, args: Any, kwargs: Any) -> Any:
    loss, listed = inspect.signature(get_updates).bind(*args, **kwargs).arguments.values()
    graph = _graph_with_tables([loss])
    if graph is None:
        return get_updates(*args, **kwargs)
    # A subclass, such as Horovod's, may reduce gradients itself.
    sums = state.current().size > 1 and bool(compat.library_classes(optimizer))
    call = _Call(sums_over_ranks=sums, by_proxy=proxied.tables_in(graph, listed))
    with graph.as_default(), _calling(call):
        manner = trials.Manner((optimizer,))
        embeddings = _choose(call, optimizer, manner, loss) if call.chooses else []
        return get_updates(loss, proxied.with_embeddings(graph, listed, embeddings))


def _choose(call: _Call, optimizer: Any, manner: trials.Manner, loss: tf.Tensor) -> list[tf.Tensor]:
    """The embeddings that a `minimize` trains although its `var_list` does not have them."""
    is_ours = call.has_chosen and any(isinstance(x, SparseOptimizer) for x in manner.appliers)
    lookups = _lookups()
    tables = {
        table: embeddings
        for table, embeddings in lookups.items()
        if call.has_chosen or table in call.by_proxy
        if is_ours or claims.is_claimed_by(table, manner.appliers) or not claims.is_claimed(table)
    }
    of_columns = (
        list(proxies.in_graph(tf.get_default_graph())) if call.has_chosen else call.by_proxy
    )
    used = set(ancestors([loss])) if tables or of_columns else set()
    for table in of_columns:
        proxied.check_loss(table, used, table in lookups)
    chosen = []
    for table, embeddings in tables.items():
        embeddings = [each for each in embeddings if each.op in used]
        if embeddings and manner.obstacle:
            call.refusals[table] = (
                f"{table.about}{type(optimizer).__name__} cannot train its rows: "
                f"{manner.obstacle}. Give the gradients of mxrec.get_sparse_embedding() to another "
                "optimizer, such as mxrec.AdamOptimizer"
            )
        elif embeddings:
            chosen += embeddings
            call.by_default.update([] if claims.is_claimed(table) else [table])
    return chosen


def _with_pairs(args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """The pairs of a call of `apply_gradients`, if they are such, and its other arguments."""
    kwargs = dict(kwargs)
    given, args = (args[0], args[1:]) if args else (kwargs.pop("grads_and_vars", None), ())
    return (list(given) if hasattr(given, "__iter__") else given), args, kwargs


def _are_pairs(pairs: Any) -> bool:
    return isinstance(pairs, list) and all(
        isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in pairs
    )


def _apply(apply: Callable[..., Any], optimizer: Any, args: Any, kwargs: Any) -> Any:
    if tf.executing_eagerly() or not (args or "grads_and_vars" in kwargs):
        return apply(*args, **kwargs)
    call = _thread.call or _Call()
    pairs, args, kwargs = _with_pairs(args, kwargs)
    graph = _graph_with_tables(tf.nest.flatten(pairs)) if _are_pairs(pairs) else None
    if graph is None or call.is_applying:
        return apply(pairs, *args, **kwargs)

    with graph.as_default(), _calling(dataclasses.replace(call, is_applying=True)):
        rows, variables = gradients.split(pairs)
        if call.chooses:  # Some wrappers take no gradient that is None.
            pairs = [pair for pair in pairs if pair[0] is not None or source_of(pair[1]) is None]
        if call.sums_over_ranks and any(gradient is not None for gradient, _ in variables):
            pairs = minimizing.sum_gradients(pairs)
            minimizing.take_from_first_rank(optimizers.default_variables())
        # A program that names some tables has left out the others on purpose.
        if call.has_chosen or any(gradients.table_of(e) not in call.by_proxy for _, e in rows):
            tables = [*call.by_default, *call.refusals]
        else:
            spared = proxies.left_out(graph, (v for _, v in variables)) - call.by_proxy
            tables = [table for table in _lookups() if table not in spared]
        at_risk = [table for table in tables if not claims.is_trained(table)]
        gates = [_gate("mxrec_guard")] if at_risk else []
        with tf.control_dependencies(gates), branching.applying(graph):
            update = apply(pairs, *args, **kwargs)
        for table in at_risk:
            was_offered = call.has_chosen or table in call.by_proxy
            if not claims.is_trained(table) and (table in call.refusals or not was_offered):
                claims.guard(table, gates[0], call.refusals.get(table, table.about + _UNTRAINED))
        return _checked_for_drift(update, pairs)


def _gradients(stock: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    found = stock(*args, **kwargs)
    if _thread.call is not None or not compat.in_plain_graph():
        return found
    given = {**dict(zip(("ys", "xs"), args)), **kwargs}
    ys, xs = tf.nest.flatten(given["ys"]), tf.nest.flatten(given["xs"])
    graph = _graph_with_tables(ys)
    if graph is None or not all(isinstance(x, compat.Variable) and x.trainable for x in xs):
        return found
    with graph.as_default():
        spared = proxies.left_out(graph, xs)
        untrained = {
            table: own
            for table, own in _lookups().items()
            if not claims.is_trained(table) and table not in spared
        }
        used = set(ancestors(y for y in ys if isinstance(y, tf.Tensor))) if untrained else set()
        at_risk = [table for table, own in untrained.items() if any(e.op in used for e in own)]
        if not at_risk:
            return found
        gate = _gate("mxrec_guard")
        with tf.control_dependencies([gate]):
            found = [None if each is None else taps.copy_of(each) for each in found]
        tensors = [getattr(each, "values", each) for each in found if each is not None]
        for table in at_risk:
            # Only the finished graph shows whether these gradients are applied, or just fetched.
            claims.guard(table, gate, table.about + _UNTRAINED, lambda: _reach_a_variable(tensors))
        return found


def _reach_a_variable(tensors: Sequence[tf.Tensor]) -> bool:
    writes = ("Assign", "Apply", "Scatter")
    return any(word in op.type for op in descendants(tensors) for word in writes)


def _gate(name: str) -> tf.Operation:
    """An op for an update to wait for. What it waits for in turn is settled afterwards."""
    with tf.device(None):
        return tf.no_op(name)


def _checked_for_drift(update: Any, pairs: Sequence[Pair]) -> Any:
    if state.current().size == 1 or not isinstance(update, (tf.Operation, tf.Tensor)):
        return update
    trained = [v for g, v in pairs if g is not None and getattr(v, "trainable", False)]
    with tf.control_dependencies([update]):
        check = drift.check_in_first_steps(trained)
    if check is None:
        return update
    with tf.control_dependencies([check]):
        return tf.identity(update) if isinstance(update, tf.Tensor) else tf.group(update)


def _apply_in_base_class(apply: Callable[..., Any], optimizer: Any, args: Any, kwargs: Any) -> Any:
    call = _thread.call
    if call is None and not trials.is_rehearsing():
        return apply(*args, **kwargs)
    given = inspect.signature(apply).bind(*args, **kwargs).arguments
    pairs = given["grads_and_vars"]
    if trials.is_rehearsing():
        return trials.note_rehearsed(pairs)
    assert call is not None
    rows, variables = gradients.split(pairs)
    if not rows:
        return apply(**given)

    work = _trainers(call, optimizer, rows)
    gate = _gate("mxrec_rows")
    if all(gradient is None for gradient, _ in variables):
        variables = [_proxy_pair()] if any(t.shares_state for t, _ in work.values()) else []
    with tf.control_dependencies([gate]):
        if variables:
            update = apply(**{**given, "grads_and_vars": variables})
        else:
            name = given.get("name") or optimizers.name_of(optimizer)
            update = _count_step(given.get("global_step"), name)
    _train_rows(call, optimizer, work, gate)
    claims.excuse({gradients.table_of(embedding) for _, embedding in rows} - call.by_default)
    return update


def _apply_keras(apply: Callable[..., Any], optimizer: Any, args: Any, kwargs: Any) -> Any:
    """Keras clips within `apply_gradients`, where the rows' gradients do not come."""
    if _thread.call is None:
        return apply(*args, **kwargs)
    pairs, args, kwargs = _with_pairs(args, kwargs)
    if not gradients.split(pairs)[0]:
        return apply(pairs, *args, **kwargs)
    with legacy_optimizers.clipping_first(optimizer, pairs) as clipped:
        return _apply_in_base_class(apply, optimizer, (clipped, *args), kwargs)


@contextlib.contextmanager
def _refusing(call: _Call, table: InnerTable) -> Iterator[None]:
    """Puts off the error of a table that was taken by default: another optimizer may claim it."""
    try:
        yield
    except ValueError as error:
        if table not in call.by_default:
            raise
        call.refusals[table] = str(error)


def _trainers(
    call: _Call, optimizer: Any, rows: Sequence[Pair]
) -> dict[InnerTable, tuple[Trainer, Any]]:
    """Each table's trainer and gradients, if it has both."""
    trainers, work = Trainers(optimizer), {}
    for table in dict.fromkeys(gradients.table_of(embedding) for _, embedding in rows):
        own = [pair for pair in rows if gradients.table_of(pair[1]) is table]
        with _refusing(call, table):
            for entries in gradients.by_table(optimizers.name_of(optimizer), own).values():
                work[table] = trainers.of(table), entries
    for table, (trainer, _) in work.items():
        claims.check(table, optimizer, trainer.rule, table in call.by_default)
    return work


def _train_rows(
    call: _Call, optimizer: Any, work: dict[InnerTable, tuple[Trainer, Any]], gate: tf.Operation
) -> None:
    def update(trainer: Trainer, tables: gradients.ByTable) -> tf.Operation:
        if trainer.factor is not None:
            factor = trainer.factor()
            tables = {t: [(context, factor * g) for context, g in own] for t, own in tables.items()}
        return tf.group(update_tables(trainer.rule, trainer.numbers, tables))

    claimed: dict[Trainer, gradients.ByTable] = {}
    for table, (trainer, entries) in work.items():
        if table in call.by_default:  # Alone, since each may be claimed without the others.
            with _refusing(call, table):
                build = functools.partial(update, trainer, {table: entries})
                claims.train_by_default(table, optimizer, gate, build)
        else:
            claimed.setdefault(trainer, {})[table] = entries
    for trainer, tables in claimed.items():
        with claims.claiming(tables, optimizer):
            compat.add_control_input(gate, update(trainer, tables))


def _proxy_pair() -> Pair:
    """A variable to train, for an optimizer that has none and must still count its steps."""
    with tf.init_scope():
        proxy = tf.Variable([[0.0]], trainable=False, name=PROXY_VARIABLE, use_resource=True)
    return tf.IndexedSlices(tf.zeros([1, 1]), tf.constant([0]), tf.constant([1, 1])), proxy


def _count_step(global_step: Any, name: str) -> tf.Operation:
    """What is left of an update that has no variable."""
    update = tf.group([] if global_step is None else [tf.assign_add(global_step, 1)], name=name)
    tf.add_to_collection(tf.GraphKeys.TRAIN_OP, update)
    return update
