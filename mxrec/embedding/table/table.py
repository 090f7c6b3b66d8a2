"""The table that users hold."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import posixpath
from typing import Any, Callable, Iterator

import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.backends.interface import DRAW_BITS, Backend, Rule, Store
from mxrec.backends.selection import current_backend
from mxrec.compat.tracking import SavedAsTensors
from mxrec.config import checks
from mxrec.config.table_spec import STATS, STATUSES, TableSpec
from mxrec.embedding.table.arguments import shard_specs
from mxrec.embedding.table.initial_values import Seeding, default_seed
from mxrec.runtime import scopes, state, tensors
from mxrec.sharding.servers.placement import check_reachable
from mxrec.sharding.servers.store import ServerStore
from mxrec.sharding.strategies import distribute

# Called for each new table of that kind. The packages above this one install their wraps from here.
ON_NEW_TABLE: dict[str, list[Callable[[], None]]] = {"eager": [], "session": []}


@dataclasses.dataclass(eq=False)
class InnerTable:
    """What the rest of the package may know of a table."""

    spec: TableSpec
    backend: Backend
    store: Store
    graph: tf.Graph | None  # None for an eager table.
    seeding: Seeding
    rule: Rule | None = None  # Set by the first optimizer that trains it.
    trains_in_sets: bool = False  # Whether one training lookup has read it and other tables.
    # These two are set for a table that `get_embedding_table` has put in a graph.
    variable_scope: str = ""
    regularizer: Callable[[tf.Tensor], tf.Tensor | None] | None = None
    # Whether the program has written rows, or removed any, since a Keras callback last reset these.
    was_upserted: bool = False
    was_removed_from: bool = False
    # With a disk tier, its folder. A copy of the rows must lie there, as memory may not hold one.
    scratch_folder: str | None = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        folder = self.spec.ssd_data_path if self.spec.ssd_vocabulary_size else None
        self.scratch_folder = None if folder is None else os.path.abspath(folder)

    @property
    def about(self) -> str:
        return checks.about(self.spec.name)

    @property
    def servers(self) -> tuple[str, ...]:
        """The parameter servers that hold its shards, if any do."""
        return self.store.servers if isinstance(self.store, ServerStore) else ()

    @property
    def scoped_name(self) -> str:
        """The name that a variable would have in its place."""
        return posixpath.join(self.variable_scope, self.spec.name)

    @contextlib.contextmanager
    def scope(self, action: str) -> Iterator[None]:
        """For the ops of one action on the table, which go into its own graph and onto the host."""
        with contextlib.ExitStack() as stack:
            in_function = not tf.executing_eagerly() and tf.get_default_graph().building_function
            if in_function and self.servers:
                check_reachable(self.about, self.servers)
            if self.graph is not None and not in_function:
                stack.enter_context(self.graph.as_default())
            elif self.graph is None and compat.in_plain_graph():
                raise ValueError(
                    f"{self.about}it was made eagerly, so a session's graph cannot use it; "
                    "call get_embedding_table inside the graph"
                )
            stack.enter_context(tf.name_scope(f"mxrec_{self.spec.name}_{action}"))
            stack.enter_context(scopes.host())
            yield


class StaticEmbTable(SavedAsTensors):
    """A table of fixed size from int64 ids to float32 rows. `get_embedding_table` makes one.

    Methods return an op or tensors in a graph, and act at once when eager. Each acts on this
    rank's shard, but for `describe`, `top` and `sample`. Those that take ids also take strings, and
    hash them as `mxrec.string_ids` does. On parameter servers, every method covers the whole table.

    >>> with tf.Graph().as_default(), tf.Session() as sess:
    ...     table = mxrec.get_embedding_table("item", 2, 1000)
    ...     _ = sess.run(mxrec.get_init_hashtable_op())
    ...     _ = sess.run(table.upsert([7], [[1.0, 2.0]]))
    ...     [array.tolist() for array in sess.run(table.export())]
    [[7], [[1.0, 2.0]]]
    """

    def __init__(self, spec: TableSpec, table_id: int, seeding: Seeding | None = None) -> None:
        if not isinstance(spec, TableSpec):
            raise ValueError("tables are made by mxrec.get_embedding_table, not by their class")
        runtime = state.current()
        with tf.init_scope(), tf.name_scope(f"mxrec_{spec.name}"):
            seeding = seeding or Seeding(default_seed())
            shards = functools.partial(shard_specs, spec, runtime.config.seed or 0, seeding)
            backend = current_backend()
            store, shard = distribute(spec, shards, backend)
            graph = None if tf.executing_eagerly() else tf.get_default_graph()
        if graph is None:  # The table has its weights by now, and is to hold the only copy.
            spec = dataclasses.replace(spec, weights=None)
        for install in ON_NEW_TABLE["eager" if graph is None else "session"]:
            install()
        self._inner = InnerTable(spec, backend, store, graph, seeding)
        self._top_capacity = shard.top_capacity
        self._table_id = table_id

    def __repr__(self) -> str:
        return f'<StaticEmbTable "{self.name}": {self._inner.spec.capacity} rows of {self.dim}>'

    def __reduce__(self) -> Any:
        """A copy or a pickle is a table of its own, with all that this one holds."""
        inner = self._inner
        return _rebuilt, (inner.spec, self._table_id, inner.seeding, self._as_tensors().save())

    @property
    def name(self) -> str:
        return self._inner.spec.name

    @property
    def dim(self) -> int:
        return self._inner.spec.dimension

    @property
    def dev_vocab_size(self) -> int:
        """The most rows over all ranks, not counting the lower tiers."""
        return self._inner.spec.device_vocabulary_size

    @property
    def slice_dev_vocab_size(self) -> int:
        """This rank's share of `dev_vocab_size`."""
        return self._top_capacity

    @property
    def initializer(self) -> Any:
        return self._inner.spec.initializer

    @property
    def key_dtype(self) -> tf.DType:
        return self._inner.spec.key_dtype

    @property
    def value_dtype(self) -> tf.DType:
        return self._inner.spec.value_dtype

    @property
    def dist_strategy(self) -> str:
        """`"MP"` or `"DP"`, which equal the members of `EmbDistributionStrategy`."""
        return self._inner.spec.distribution_strategy

    @property
    def table_id(self) -> int:
        """The table's ordinal in its graph, or among eager tables, from 0."""
        return self._table_id

    def size(self) -> tf.Tensor:
        """The number of rows in use."""
        return self.stats()["size"]

    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        """`(keys [n], values [n, dim])`, in any order."""
        with self._inner.scope("export"):
            return self._inner.store.export()

    def upsert(self, keys: Any, values: Any) -> tf.Operation | None:
        """Writes rows of shape `keys.shape + [dim]`, bypassing admission.

        Of repeated keys the last wins, and a row that exists keeps its optimizer state. If the new
        keys do not all fit, it fails with `ResourceExhaustedError` and writes nothing.
        """
        inner = self._inner
        with inner.scope("upsert"):
            ids = tensors.keys(f"{inner.about}keys", keys)
            rows = tensors.floats(f"{inner.about}values", values)
            wanted = ids.shape.concatenate([self.dim])
            message = f"{inner.about}values must have the shape of keys plus [{self.dim}]"
            if not rows.shape.is_compatible_with(wanted):
                raise ValueError(f"{message}, {wanted}, got {rows.shape}")
            if not (rows.shape.is_fully_defined() and wanted.is_fully_defined()):
                shape = tf.concat([tensors.shape(ids), [self.dim]], 0)
                rows = tensors.after_check(
                    tensors.same_shape(shape, tensors.shape(rows)), message, rows
                )
            ids, rows = tensors.flat(ids), tf.reshape(rows, [-1, self.dim])
            done = inner.store.upsert(ids, rows)
        inner.was_upserted |= ids.shape.num_elements() != 0
        return done

    def remove(self, keys: Any) -> tf.Operation | None:
        """Drops the rows, optimizer state and counts of these ids."""
        inner = self._inner
        with inner.scope("remove"):
            ids = tensors.flat(tensors.keys(f"{inner.about}keys", keys))
            inner.was_removed_from |= ids.shape.num_elements() != 0
            return inner.store.remove(ids)

    def clear(self) -> tf.Operation | None:
        """Drops every row, with its optimizer state, and every count."""
        with self._inner.scope("clear"):
            self._inner.was_removed_from = True
            return self._inner.store.clear()

    def evict(self, now: Any = None) -> tf.Tensor:
        """Drops the rows that no training lookup has read for over `max_cold_secs`.

        Args:
          now: Unix seconds. By default the greatest `now` that a lookup has passed or, if none
            has, the wall clock.

        Returns:
          How many rows went.
        """
        inner = self._inner
        with inner.scope("evict"):
            return inner.store.evict(tensors.time(f"{inner.about}now", now))

    def describe(self, ids: Any) -> dict[str, tf.Tensor]:
        """Tells whether ids have rows, and how much they have been used. It changes nothing.

        It covers the whole table. So if ranks share the table's rows, all of them must call it,
        each with any ids.

        Args:
          ids: integers or strings, of any shape.

        Returns:
          Three tensors of that shape. `status` is `"present"` for an id with a row, `"waiting"` for
          one that is counted towards `min_used_times`, and otherwise `"absent"`. `count` is the
          id's occurrences in training lookups. `last_used` is the time from which its row ages, in
          Unix seconds or the unit of `now`. It is -1 if there is no row, or the row has no age yet.

        Raises:
          ValueError: `ids` are neither integers nor strings.

        >>> with tf.Graph().as_default(), tf.Session() as sess:
        ...     table = mxrec.get_embedding_table("user", 2, 1000, min_used_times=2)
        ...     _ = sess.run(mxrec.get_init_hashtable_op())
        ...     _ = sess.run(mxrec.embedding_lookup(table, [7, 7, 8]))
        ...     sess.run(table.describe([7, 8, 9]))["status"].tolist()
        [b'present', b'waiting', b'absent']
        """
        inner = self._inner
        with inner.scope("describe"):
            ids = tensors.keys(f"{inner.about}ids", ids)
            columns = tf.unstack(inner.store.records(tensors.flat(ids)), 3, axis=1)
            status, count, time = (tf.reshape(each, tensors.shape(ids)) for each in columns)
            return {"status": tf.gather(STATUSES, status), "count": count, "last_used": time}

    def top(self, k: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """The most used rows of the whole table. If ranks share its rows, all must call it.

        Args:
          k: how many rows to give, if the table has that many.

        Returns:
          `(ids, counts)`, the most used first. Of equal counts, the lower id comes first.

        Raises:
          ValueError: `k` is not an integer from 0.

        >>> with tf.Graph().as_default(), tf.Session() as sess:
        ...     table = mxrec.get_embedding_table("film", 2, 1000)
        ...     _ = sess.run(mxrec.get_init_hashtable_op())
        ...     _ = sess.run(mxrec.embedding_lookup(table, [5, 7, 7, 8]))
        ...     [array.tolist() for array in sess.run(table.top(2))]
        [[7, 5], [2, 1]]
        """
        inner = self._inner
        with inner.scope("top"):
            return inner.store.most_used(tensors.count(f"{inner.about}k", k))

    def sample(
        self, n: Any, power: float = 0.75, seed: int | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Draws rows with replacement, each in proportion to its count to a power.

        It changes nothing, and is cheap enough to draw the negatives of every step. It covers the
        whole table. So if ranks share the table's rows, all must call it, each with any `n`.

        Args:
          n: how many to draw.
          power: from 0, with which all rows are as likely, to 2.
          seed: as for `tf.random.uniform`. It fixes the sequence, in which each run draws anew.

        Returns:
          `(ids, probabilities)`, both `[n]`. A probability is that of one draw giving that id. Both
          are empty while there is no row to draw, as before the first step.

        Raises:
          ValueError: an argument is out of range.

        >>> with tf.Graph().as_default(), tf.Session() as sess:
        ...     table = mxrec.get_embedding_table("film", 2, 1000)
        ...     _ = sess.run(mxrec.get_init_hashtable_op())
        ...     _ = sess.run(mxrec.embedding_lookup(table, [5, 7, 7, 7]))
        ...     ids, probabilities = sess.run(table.sample(100, power=1))
        >>> sorted(set(zip(ids.tolist(), probabilities.tolist())))
        [(5, 0.25), (7, 0.75)]
        """
        inner = self._inner
        power = checks.number(f"{inner.about}power", power, 0, 2)
        if seed is not None:
            seed = checks.integer(f"{inner.about}seed", seed, checks.INT64_MIN, checks.INT64_MAX)
        with inner.scope("sample"):
            shape = tf.reshape(tensors.count(f"{inner.about}n", n), [1])
            bits = tf.random.uniform(shape, 0, 2**DRAW_BITS, tf.int64, seed)
            ids, probabilities, _ = inner.store.sample(bits, power)
            found = tf.where_v2(probabilities > 0)
            return tf.gather_nd(ids, found), tf.gather_nd(probabilities, found)

    def stats(self) -> dict[str, tf.Tensor]:
        """Int64 scalars that describe the shard, all of one moment: see docs/api.md."""
        with self._inner.scope("stats"):
            return dict(zip(STATS, tf.unstack(self._inner.store.stats())))

    def summary(self) -> tf.Tensor | None:
        """`stats()` for TensorBoard, under `mxrec/<name>/`.

        In a session's graph it gives a serialized `Summary`, which `tf.summary.merge_all` includes
        too. Otherwise it writes to the default summary writer, at the default step.
        """
        inner = self._inner
        scalars = {f"mxrec/{self.name}/{key}": value for key, value in self.stats().items()}
        if inner.graph is None:
            for tag, value in scalars.items():
                compat.write_scalar_summary(tag, value)
            return None
        with inner.scope("summary"):
            summary = tf.raw_ops.ScalarSummary(
                tags=list(scalars), values=tf.stack(list(scalars.values()))
            )
            tf.add_to_collection(tf.GraphKeys.SUMMARIES, summary)
            return summary


def _rebuilt(spec: TableSpec, table_id: int, seeding: Seeding, tensors: Any) -> StaticEmbTable:
    table = StaticEmbTable(spec, table_id, seeding)
    table._as_tensors().restore(tensors)
    return table


def inner_of(table: Any, what: str = "emb_table") -> InnerTable:
    """The inside of a table. `what` names the argument, in case it is no table."""
    if not isinstance(table, StaticEmbTable):
        raise checks.refuse(what, "a table from mxrec.get_embedding_table", table)
    return table._inner
