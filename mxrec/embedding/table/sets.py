"""Looks up and updates several tables at once, in as few sets as their kinds allow."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any, Callable, Hashable, Iterable, Mapping, Sequence

import tensorflow.compat.v1 as tf

from mxrec.backends.interface import (
    Change,
    LookupContext,
    PlanParts,
    Request,
    Rule,
    StoreSet,
    Watch,
)
from mxrec.embedding.table.table import InnerTable
from mxrec.runtime.ascend import branching
from mxrec.sharding.servers.store import ServerStore
from mxrec.sharding.sharded import ShardedStore


def look_up_tables(
    requests: Mapping[InnerTable, Request], watches: Mapping[InnerTable, Watch]
) -> dict[InnerTable, tf.Tensor]:
    """`StoreSet.lookup` for each table. Call it in the scope of one of them."""
    results: dict[InnerTable, tf.Tensor] = {}
    kinds = {table: (r.training, r.counted, id(r.now)) for table, r in requests.items()}
    for tables in _sets(requests, kinds.get):
        for table in tables:
            table.trains_in_sets |= len(tables) > 1 and requests[table].training
        found = _joined(tables).lookup([requests[t] for t in tables], [watches[t] for t in tables])
        results.update(zip(tables, found))
    return results


def sets_to_plan(tables: Iterable[InnerTable]) -> list[tuple[list[InnerTable], StoreSet]]:
    """Those of the tables that can plan ahead, in the sets in which they do."""
    able = (table for table in tables if table.spec.trainable and table.store.plans_ahead)
    ordered = sorted(dict.fromkeys(able), key=lambda table: table.spec.name)
    return [(members, _joined(members)) for members in _sets(ordered, lambda _: None)]


def read_plans(
    plans: Mapping[InnerTable, PlanParts], ordinal: tf.Tensor, watches: Mapping[InnerTable, Watch]
) -> dict[InnerTable, tf.Tensor]:
    """`StoreSet.read_plans` for each table. Call it in the scope of one of them."""
    results: dict[InnerTable, tf.Tensor] = {}
    for tables, stores in sets_to_plan(plans):
        for table in tables:
            table.trains_in_sets |= len(tables) > 1
        found = stores.read_plans([plans[t] for t in tables], ordinal, [watches[t] for t in tables])
        results.update(zip(tables, found))
    return results


def update_tables(
    rule: Rule,
    numbers: Callable[[Callable[[], tf.Tensor]], Sequence[Any]],
    gradients: Mapping[InnerTable, Sequence[tuple[LookupContext, tf.Tensor]]],
    together: bool = False,
) -> list[tf.Operation | None]:
    """One step of each table. Those that have been looked up with others take it together.

    Args:
      numbers: gives the rule's hyperparameters, from a function that counts a table's updates.
      together: whether the others do too. That suits a `tf.function`, which runs updates in turn.
    """
    updates = []
    for tables in _sets(gradients, lambda table: together or table.trains_in_sets or table):
        with tables[0].scope("update"), contextlib.ExitStack() as stack:
            applied = rule
            if branching.must_leave():
                applied = dataclasses.replace(rule, only_if=branching.is_taken())
                stack.enter_context(tf.control_dependencies(None))
            changes = list(map(Change, _hypers(tables, numbers), [gradients[t] for t in tables]))
            updates.append(_joined(tables).update(applied, changes))
        for table in tables:
            if table.rule is None:
                table.store.expect(rule)
            table.rule = rule
    return updates


def _hypers(
    tables: Sequence[InnerTable], numbers: Callable[[Callable[[], tf.Tensor]], Sequence[Any]]
) -> list[tf.Tensor]:
    """One tensor for all tables, unless a schedule asks for their steps."""
    asked = []

    def steps(table: InnerTable) -> tf.Tensor:
        asked.append(table)
        return table.store.step()

    def hyper(table: InnerTable) -> tf.Tensor:
        return tf.convert_to_tensor(numbers(functools.partial(steps, table)), tf.float32)

    first = hyper(tables[0])
    return [first, *(hyper(table) if asked else first for table in tables[1:])]


def _sets(
    tables: Iterable[InnerTable], key: Callable[[InnerTable], Hashable]
) -> list[list[InnerTable]]:
    sets: dict[Hashable, list[InnerTable]] = {}
    for table in tables:
        kind = type(table.store), type(table.backend), table.servers
        sets.setdefault((kind, key(table)), []).append(table)
    # Ranks must agree on the order in a set, though their dicts need not.
    return [sorted(members, key=lambda table: table.spec.name) for members in sets.values()]


def _joined(tables: Sequence[InnerTable]) -> StoreSet:
    stores, first = [table.store for table in tables], tables[0]
    if isinstance(first.store, (ShardedStore, ServerStore)):
        return first.store.join(stores)
    return first.backend.join(stores)
