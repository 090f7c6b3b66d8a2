"""Which optimizer trains each table of a session's graph.

An optimizer *claims* a table when it is given that table's gradients. A stock `minimize` takes the
tables that nobody has claimed only *by default*: its update of their rows is switched off if
another optimizer claims them later. And an update of variables alone is *guarded*: it fails for as
long as some table that is looked up for training has no optimizer of either kind.

Both depend on what is built later, so each is made twice. Its op is taken out of the graph, so
that it costs nothing. And a flag tells those sessions that have copied the graph already.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import secrets
from typing import Any, Callable, Collection, Iterable, Iterator

import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.backends.interface import Rule
from mxrec.compat.optimizers import name_of
from mxrec.compat.scratch import only_if
from mxrec.embedding.table.graphs import graph_dictionary
from mxrec.embedding.table.table import InnerTable
from mxrec.runtime import scopes
from mxrec.runtime.ascend import adapter
from mxrec.runtime.native import core, ops

# Far from those of the shards and their ordering locks, and of any other process that runs the op.
_flags = itertools.count(-(2**40) * (1 + secrets.randbits(22)), -1)


class _Switch:
    """Ops that others wait for until it is turned off."""

    def __init__(self) -> None:
        self._flag = next(_flags)
        self._edges: list[tuple[tf.Operation, tf.Operation]] = []

    def is_on(self) -> tf.Tensor:
        return tf.equal(tf.reshape(ops.mxrec_read_flag(self._flag), []), 0)

    def attach(self, gate: tf.Operation, op: tf.Operation) -> None:
        compat.add_control_input(gate, op)
        if compat.in_plain_graph():  # A branch or a function is closed once it is built.
            self._edges.append((gate, op))

    def turn_off(self) -> None:
        core.raise_flag(self._flag)
        while self._edges:
            gate, op = self._edges.pop()
            compat.set_control_inputs(gate, [o for o in gate.control_inputs if o is not op])


@dataclasses.dataclass
class _Standing:
    optimizer: Any = None  # The latest that trains it.
    is_claimed: bool = False
    guards: _Switch = dataclasses.field(default_factory=_Switch)
    default_updates: _Switch = dataclasses.field(default_factory=_Switch)
    by_default: list[Any] = dataclasses.field(default_factory=list)  # The optimizers of those.


def _standing(table: InnerTable) -> _Standing:
    standings = graph_dictionary(table.graph, "optimizers of tables")
    if table not in standings:
        standings[table] = _Standing()
    return standings[table]


def is_claimed(table: InnerTable) -> bool:
    return _standing(table).is_claimed


def is_claimed_by(table: InnerTable, optimizers: Iterable[Any]) -> bool:
    return is_claimed(table) and any(_standing(table).optimizer is each for each in optimizers)


def optimizer_of(table: InnerTable) -> Any:
    return _standing(table).optimizer


def is_trained(table: InnerTable) -> bool:
    return is_claimed(table) or _standing(table).optimizer is not None


def check_rule(table: InnerTable, name: str, rule: Rule) -> None:
    """Raises unless the optimizer of this name can go on from the state that the table keeps."""
    if table.rule is not None and table.rule.name != rule.name:
        raise ValueError(
            f"{table.about}it keeps the state of the optimizer {table.rule.name}, so "
            f"{name} ({rule.name}) cannot train it too; use one kind per table, and give the "
            "other a var_list without it"
        )
    if table.rule is not None and table.rule.runs != rule.runs:
        raise ValueError(
            f"{table.about}it is trained with accumulation_steps={table.rule.runs}, so "
            f"{name} cannot train it with {rule.runs}; use one value per table"
        )


def check(table: InnerTable, optimizer: Any, rule: Rule, by_default: bool = False) -> None:
    """Raises unless the optimizer may train the table beside those that do already."""
    standing = _standing(table)
    if standing.optimizer in (None, optimizer) or not (by_default or standing.is_claimed):
        return
    check_rule(table, name_of(optimizer), rule)
    if rule.vectors or rule.scalars or rule.runs > 1:
        raise ValueError(
            f"{table.about}another optimizer object trains it already, and a table keeps the state "
            f"of only one, where a variable has slots for each. Use one "
            "object for both updates, or give this one a var_list without the table"
        )


@contextlib.contextmanager
def claiming(tables: Collection[InnerTable], optimizer: Any) -> Iterator[None]:
    """For building the update of tables that passed `check`. If that fails, none is claimed."""
    displaced = {
        table: table.rule
        for table in tables
        if any(each is not optimizer for each in _standing(table).by_default)
    }
    for table in displaced:
        table.rule = None
    try:
        yield
    except BaseException:
        for table, rule in displaced.items():
            table.rule = rule
        raise
    for table in tables:
        standing = _standing(table)
        standing.guards.turn_off()
        standing.optimizer, standing.is_claimed = optimizer, True
        if table in displaced:
            standing.default_updates.turn_off()
            standing.default_updates, standing.by_default = _Switch(), []


def excuse(tables: Iterable[InnerTable]) -> None:
    """Lifts the guards of tables that an optimizer was given, if only with gradients of None."""
    for table in tables:
        _standing(table).guards.turn_off()


def train_by_default(
    table: InnerTable, optimizer: Any, gate: tf.Operation, update: Callable[[], tf.Operation]
) -> None:
    """Makes `gate` wait for what `update` builds, until another optimizer claims the table."""
    standing = _standing(table)
    with scopes.host():
        wanted = standing.default_updates.is_on()
        if adapter.runs_model():  # No op of an NPU's may be skipped.
            message = "another optimizer took it after this session had run; make a new session"
            with tf.control_dependencies([_require(wanted, table.about + message)]):
                op = update()
        else:
            op = only_if(wanted, update)
    standing.default_updates.attach(gate, op)
    standing.guards.turn_off()
    standing.optimizer = optimizer
    standing.by_default.append(optimizer)


def guard(
    table: InnerTable, gate: tf.Operation, message: str, applies: Callable[[], bool] | None = None
) -> None:
    """Makes `gate` fail with this message until an optimizer has the table.

    `applies`, if given, is asked in each such run whether to fail.
    """
    guards = _standing(table).guards
    with scopes.host(), tf.name_scope(f"mxrec_{table.spec.name}_has_optimizer"):
        fails = guards.is_on()
        if applies is not None:
            fails = tf.logical_and(fails, tf.py_func(applies, [], tf.bool))
        guards.attach(gate, _require(tf.logical_not(fails), message))


def _require(condition: tf.Tensor, message: str) -> tf.Operation:
    """Not `tf.Assert`, which logs an error if its op seems to go unused."""
    return tf.raw_ops.Assert(condition=condition, data=[message])
