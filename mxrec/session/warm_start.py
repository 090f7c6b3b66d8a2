"""Makes warm starts treat a table as a trainable variable that was declared in its place.

TensorFlow replaces a variable's initializer by an op that reads the checkpoint. No op can load a
table, so a session loads it right after the run that has initialized it.
"""

from __future__ import annotations

import dataclasses
import re
import threading
import weakref
from typing import Any, Callable, Collection, Mapping, Sequence

import tensorflow.compat.v1 as tf

from mxrec.checkpoint.coordination import ordering_lock
from mxrec.checkpoint.load.matching import Matching
from mxrec.checkpoint.manager import CheckpointManager
from mxrec.compat import savers
from mxrec.config import checks
from mxrec.embedding.table import proxies
from mxrec.embedding.table.shards import is_initialized
from mxrec.embedding.table.table import StaticEmbTable, inner_of
from mxrec.session import coverage
from mxrec.session.warm_source import WarmSource
from mxrec.sharding.servers.store import ServerStore

# Of `(tables, source)`. A meta graph leaves out a collection whose key is no string.
_PLANNED = ("mxrec", "warm starts")

# By session, the names of the tables that are past their warm start.
_started: weakref.WeakKeyDictionary[tf.Session, set[str]] = weakref.WeakKeyDictionary()
_thread = threading.local()


def install() -> None:
    savers.wrap_warm_starts(_warm_start, _init_from_checkpoint)


def cancel(sess: tf.Session, tables: Sequence[StaticEmbTable]) -> None:
    """A restore takes the place of a warm start, as it does for variables."""
    _started.setdefault(sess, set()).update(table.name for table in tables)


def _warm_start(
    stock: Callable[..., None],
    ckpt_to_initialize_from: Any,
    vars_to_warm_start: Any = ".*",
    var_name_to_vocab_info: Any = None,
    var_name_to_prev_var_name: Any = None,
) -> None:
    source, chosen = ckpt_to_initialize_from, vars_to_warm_start
    vocabularies, renamed = var_name_to_vocab_info, var_name_to_prev_var_name
    graph = tf.get_default_graph()
    tables = coverage.tables_in(graph)
    for table in tables:
        proxy = proxies.in_graph(graph).get(inner_of(table))
        if any(name in (vocabularies or ()) for name in [*_names(table), proxy and proxy.name]):
            raise ValueError(
                f"{checks.about(table.name)}it is keyed by raw ids and has no vocabulary, so leave "
                "it out of var_name_to_vocab_info"
            )
    before = proxies.initial_values(graph) if tables else {}
    if tables or coverage.estimator_options(graph):
        # A string picks among trainable variables, and a list among all, optimizers' included.
        listed = chosen if isinstance(chosen, list) else []
        patterns = [each for each in listed if isinstance(each, str)]
        if isinstance(chosen, str):
            taken, with_state = [t for t in tables if _matches([chosen], t, ":0")], []
        elif patterns:
            taken = [t for t in tables if _matches(patterns, t, ":0")]
            with_state = [t for t in taken if _matches(patterns, t, "/state:0")]
        else:
            taken = tables if _has_all(listed, tf.trainable_variables()) else []
            with_state = taken if _has_all(listed, tf.global_variables()) else []
        renamed = dict(renamed or {})
        stored = {t.name: renamed.pop(name) for t in taken for name in _names(t) & renamed.keys()}
        source = _plan(source, taken, stored, with_state).local
    with savers.variables_only():
        stock(source, chosen, vocabularies, renamed)
    if before:
        _follow_proxies(ckpt_to_initialize_from, before, taken, stored, with_state)


def _init_from_checkpoint(stock: Callable[..., None], source: Any, assignment_map: Any) -> None:
    tables = coverage.tables_in(tf.get_default_graph())
    if not tables:
        stock(source, assignment_map)
        return
    pairs = assignment_map.items() if isinstance(assignment_map, Mapping) else assignment_map
    rest, stored, taken = [], {}, set()
    for key, target in pairs:
        is_name = isinstance(target, str)
        named = [t for t in tables if t is target or (is_name and target in _names(t))]
        stored.update({table.name: key for table in named})
        taken.update(named)
        if not named:
            rest.append((key, target))
            if is_name and key.endswith("/"):
                scope = target.rpartition("/")[0]
                taken.update(
                    t
                    for t in tables
                    if not scope or inner_of(t).scoped_name.startswith(f"{scope}/")
                )
    if _has_all([target for _, target in rest], tf.trainable_variables()):
        taken.update(tables)
    before = proxies.initial_values(tf.get_default_graph())
    stock(source, dict(rest) if isinstance(assignment_map, Mapping) else rest)
    if taken:
        _plan(source, [table for table in tables if table in taken], stored, ())
    _follow_proxies(source, before, taken, stored, ())


def _follow_proxies(
    source: Any,
    before: Mapping[Any, tf.Tensor],
    taken: Collection[StaticEmbTable],
    stored: Collection[str],
    with_state: Collection[StaticEmbTable],
) -> None:
    """A column's table comes from where its proxy does, unless the call has named another source.

    `taken` and `stored` are what has been planned already, and `before` is from before the call.
    """
    graph = tf.get_default_graph()
    found = {n: old for n, old in proxies.warm_started(graph, before).items() if n not in stored}
    renamed = {name: former for name, former in found.items() if name != former}
    tables = [
        table
        for table in coverage.tables_in(graph)
        if table.name in renamed or (table.name in found and table not in taken)
    ]
    if tables:
        _plan(source, tables, renamed, with_state)


def _plan(
    source: Any,
    tables: Sequence[StaticEmbTable],
    stored: Mapping[str, str],
    with_state: Collection[StaticEmbTable],
) -> WarmSource:
    """`stored` maps tables' names to those in the source, which may have scopes."""
    graph = tf.get_default_graph()
    options = coverage.estimator_options(graph)
    own = CheckpointManager(**options).matching if options else Matching("unloaded")
    if own.missing == "empty":  # A misspelt key must not leave its table empty.
        Matching(rename=own.formerly).check_names([t.name for t in coverage.tables_in(graph)])
    rename = {name: former.rpartition("/")[2] for name, former in stored.items()}
    opened = WarmSource(source, dataclasses.replace(own, rename=rename), with_state)
    # The graph keeps the source even with no table, since the variables need its local copy.
    graph.add_to_collection(_PLANNED, (tables, opened))
    if tables:
        savers.wrap_session_run(_run)
    return opened


def _run(stock: Callable[..., Any], sess: tf.Session, args: Any, kwargs: Any) -> Any:
    result = stock(*args, **kwargs)
    planned = sess.graph.get_collection(_PLANNED)
    if planned and not (ordering_lock.is_held() or getattr(_thread, "starting", False)):
        _thread.starting = True
        try:
            _start_tables(sess, planned, args[0] if args else kwargs["fetches"])
        finally:
            _thread.starting = False
    return result


def _start_tables(sess: tf.Session, planned: Sequence[Any], fetches: Any) -> None:
    def is_due(table: StaticEmbTable) -> bool:
        store = inner_of(table).store
        if isinstance(store, ServerStore):  # A worker's session finds it initialized too.
            return store.is_initialized_by(fetches)
        return is_initialized(inner_of(table), sess)

    started = _started.setdefault(sess, set())
    for tables, source in reversed(planned):  # The last call wins, as for a variable.
        ready = [t for t in tables if t.name not in started and is_due(t)]
        if ready:
            source.load(ready, sess)
            cancel(sess, ready)


def _has_all(given: Sequence[Any], variables: Sequence[Any]) -> bool:
    """Whether these variables or names include all of `variables`, and there are any."""
    names = {getattr(each, "name", each) for each in tf.nest.flatten(list(given))}
    return bool(variables) and all({v.name, v.op.name} & names for v in variables)


def _names(table: StaticEmbTable) -> set[str]:
    return {table.name, inner_of(table).scoped_name}


def _matches(patterns: Sequence[str], table: StaticEmbTable, ending: str) -> bool:
    """A pattern that begins with the table's own name need not spell out its scopes."""
    scoped = inner_of(table).scoped_name + ending
    return any(
        re.match(p, scoped) or (p.startswith(table.name) and re.match(p, table.name + ending))
        for p in patterns
    )
