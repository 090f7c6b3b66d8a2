"""The seam between tables and their storage.

A `Store` is one table's rows, and a `StoreSet` is how some stores take a training step together.
Every lookup and update goes through a set, also that of one table. A `Backend` makes the store of
this rank's shard; with several ranks, `mxrec.sharding` wraps that in one that reaches them all.
Methods that return tensors add ops in a graph and act at once when eager.
"""

from __future__ import annotations

import abc
import dataclasses
from typing import Any, Callable, ContextManager, NamedTuple, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from mxrec.config.table_spec import ShardSpec
from mxrec.format.contents import Contents


@dataclasses.dataclass(frozen=True)
class Request:
    """One lookup.

    Attributes:
      ids: int64 `[n]`.
      training: whether the rows are to be trained.
      counts: int64 `[n]`, the occurrences that each id stands for (default 1). An id of count 0
        is padding: it reads zeros and never enters the table.
      padding_id: an id that is always padding.
      splits: int64 `[bags + 1]`. If given, the result is the sum of each bag's rows.
      now: int64 of any shape, of which the greatest counts. None or empty is the wall clock.
      wall_clock: int64, to use in place of this machine's clock, so that copies of a table agree.
      counted: if False, a training lookup trains the rows that exist and leaves the index alone.
    """

    ids: tf.Tensor
    training: bool
    counts: tf.Tensor | None = None
    padding_id: int | None = None
    splits: tf.Tensor | None = None
    now: tf.Tensor | None = None
    wall_clock: tf.Tensor | None = None
    counted: bool = True


# What a store needs to turn an embedding's gradient into an update. Only that store reads it.
# It is a nest, and in a shard's the first tensor comes from the host's op that made the lookup.
LookupContext = Any

# Called once in a training lookup with the `[k, dim]` tensor whose gradient the store wants, and
# its context. The store computes its result from the tensor that comes back.
Watch = Callable[[tf.Tensor, LookupContext], tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Rule:
    """An optimizer's update of one row.

    Attributes:
      name: the rule's name in checkpoints. If cpp/core/kernels/rules.inc has no kernel of that
        name, it is a general rule: see general.py.
      vectors: the initial value of each vector of the state, which has one number per weight.
      scalars: the initial value of each scalar, which has one number per row. A row's state is
        stored as its vectors, then its scalars.
      apply: the update in stock ops, `(w, state, g, hyper, t) -> (w, state)`. `w` and `g` are
        `[k, dim]`; `state` lists the vectors as `[k, dim]`, then the scalars as `[k, 1]`; `hyper`
        lists float32 scalars; `t` is the float32 ordinal of this update, from 1.
      runs: of this many runs of an update, the last takes the step, on their mean gradient.
      only_if: for rows on an NPU, a boolean scalar. A run in which it is false changes nothing.
    """

    name: str
    vectors: tuple[float, ...]
    scalars: tuple[float, ...]
    apply: Callable[..., tuple[tf.Tensor, list[tf.Tensor]]]
    runs: int = 1
    only_if: tf.Tensor | None = None

    def first_state(self, dim: int) -> list[float]:
        return [value for value in self.vectors for _ in range(dim)] + list(self.scalars)


class Ahead(NamedTuple):
    """The place of a batch that is planned ahead."""

    stream: tf.Tensor  # int64 []: see cpp/core/table/planner.h.
    wanted: tf.Tensor  # bool []: false for a blank, which changes nothing.


class Limits(NamedTuple):
    """What is known of the size of a table's plans, for a store that wants static shapes."""

    ids: int | None = None
    padded: bool = False  # Whether the rest of the step would gain from that.
    distinct: int | None = None  # These two are the user's bounds.
    new: int | None = None


class Planned(NamedTuple):
    inverse: tf.Tensor  # int32 [n]: each id's place among the plan's unique rows; 0 for padding.
    parts: tuple[tf.Tensor, ...]  # What the store needs to read those rows and to train them.


# The parts of a plan, and the number of its ids if that is static.
PlanParts = Tuple[Sequence[tf.Tensor], Optional[int]]


class Change(NamedTuple):
    """One table's part of an update."""

    hyper: tf.Tensor  # float32 [h]
    gradients: Sequence[tuple[LookupContext, tf.Tensor]]  # Dense, of the tensors that were watched.


# What fills a `Best` where there are too few rows, with a score of minus infinity.
NO_ID = -1
# A draw's random number is below 2 to this power, so that a float64 holds it.
DRAW_BITS = 52


class Best(NamedTuple):
    """Each query's best rows, by falling score and then by id."""

    scores: tf.Tensor  # float32 [queries, k]
    ids: tf.Tensor  # int64 [queries, k]


class Drawn(NamedTuple):
    """Rows that were drawn by their weights. A draw that found none has the probability 0."""

    ids: tf.Tensor  # int64 [n]
    probabilities: tf.Tensor  # float32 [n]
    total: tf.Tensor  # float32 []: the sum of all rows' weights.


class Store(abc.ABC):
    """The rows of one table, outside a training step.

    Attributes:
      initializer: the op that gives a session a new table, unless it has one. None when eager.
      strict_initializer: the same, but it fails if the session's table has been trained.
      locator: an int64 scalar, built with the table, whose value tells which shard a session has.
      plans_ahead: whether its sets can plan ahead. If not, its ids are planned in their step.
    """

    initializer: tf.Operation | None
    strict_initializer: tf.Operation | None
    locator: tf.Tensor
    plans_ahead = True

    @abc.abstractmethod
    def expect(self, rule: Rule) -> None:
        """Has the init op, unless it has run, reserve a disk's space for that rule's state."""

    @abc.abstractmethod
    def step(self) -> tf.Tensor:
        """The number of updates so far, as an int64 scalar."""

    @abc.abstractmethod
    def stats(self) -> tf.Tensor:
        """This shard's `STATS`, as an int64 vector."""

    @abc.abstractmethod
    def records(self, ids: tf.Tensor) -> tf.Tensor:
        """For `[n]` ids of any shard, int64 `[n, 3]`: a place in `STATUSES`, a count and a time."""

    @abc.abstractmethod
    def most_used(self, k: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The ids and counts of up to k rows of all shards, by falling count and then by id."""

    @abc.abstractmethod
    def top_k(self, queries: tf.Tensor, k: tf.Tensor, max_norm: float) -> Best:
        """The best rows of all shards for `[n, dim]` queries. A `max_norm` of 0 clips no row."""

    @abc.abstractmethod
    def sample(self, bits: tf.Tensor, power: float) -> Drawn:
        """A row of any shard for each of `[n]` random numbers, by its count to that power."""

    @abc.abstractmethod
    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        """This shard's ids and rows."""

    @abc.abstractmethod
    def upsert(self, ids: tf.Tensor, rows: tf.Tensor) -> tf.Operation | None:
        """Writes `[n, dim]` rows."""

    @abc.abstractmethod
    def remove(self, ids: tf.Tensor) -> tf.Operation | None:
        """Drops the rows and counts of `[n]` ids."""

    @abc.abstractmethod
    def clear(self) -> tf.Operation | None:
        """Drops every row and count."""

    @abc.abstractmethod
    def evict(self, now: tf.Tensor | None) -> tf.Tensor:
        """Drops this shard's cold rows, and gives their number as an int64 scalar."""

    @abc.abstractmethod
    def contents(self, sess: tf.Session | None, handle: int | None = None) -> Contents:
        """This shard as `sess` holds it (None when eager). Adds no ops.

        `handle` is the value of `locator`, if the caller has fetched it already.
        """


class StoreSet(abc.ABC):
    """Stores of one kind, which take a step together. Make a set for each use.

    Each method takes and gives one item for each store. A lookup context belongs to its store, so
    an update's set need not be that of the lookups. The last four methods are for look-ahead.
    """

    @abc.abstractmethod
    def lookup(self, requests: Sequence[Request], watches: Sequence[Watch]) -> list[tf.Tensor]:
        """The rows as `[n, dim]`, or their sums as `[bags, dim]`.

        The requests have the same `training`, `counted`, `now` and `wall_clock`. Without `splits`,
        a back end's shard watches the result itself.
        """

    @abc.abstractmethod
    def update(self, rule: Rule, changes: Sequence[Change]) -> tf.Operation | None:
        """One step for each id that has a gradient."""

    def prepare(self, requests: Sequence[Request]) -> Any:
        """The part of planning that needs no table, as a nest of tensors."""
        raise NotImplementedError

    def submit(
        self,
        prepared: Any,
        padding_id: int | None,
        now: tf.Tensor | None,
        ahead: Ahead,
        limits: Sequence[Limits],
    ) -> tf.Tensor:
        """Starts the plans beside the caller, and gives an int64 vector of static length."""
        raise NotImplementedError

    def collect(self, prepared: Any, started: tf.Tensor, limits: Sequence[Limits]) -> list[Planned]:
        """Waits for the plans that `submit` has started."""
        raise NotImplementedError

    def read_plans(
        self, plans: Sequence[PlanParts], ordinal: tf.Tensor, watches: Sequence[Watch]
    ) -> list[tf.Tensor]:
        """The `[k, dim]` unique rows of the plans of batch number `ordinal`. It watches those."""
        raise NotImplementedError


class Groups(NamedTuple):
    """The distinct ids of a request, ordered by `id mod shards`.

    A back end that needs static shapes may pad `ids` and `counts` at the end with padding.
    """

    ids: tf.Tensor  # int64 [k]
    counts: tf.Tensor  # int64 [k]
    inverse: tf.Tensor  # int32 [n]: each occurrence's place in `ids`, negative for padding
    sizes: tf.Tensor  # int64 [shards]: the distinct ids of each shard


class Expansion(NamedTuple):
    """`rows[inverse]`, with zeros for padding; given `splits`, each bag's (weighted) sum."""

    rows: tf.Tensor
    inverse: tf.Tensor
    splits: tf.Tensor | None = None
    weights: tf.Tensor | None = None


class Backend(abc.ABC):
    """Where rows live, and the arithmetic on batches of them that suits that place.

    What is above the seam builds its ops on the host, but for those in `beside_rows`.
    """

    @abc.abstractmethod
    def create_shard(self, spec: ShardSpec) -> Store:
        """A shard in the current graph, or an eager one."""

    @abc.abstractmethod
    def join(self, shards: Sequence[Any]) -> StoreSet:
        """The set of some of this back end's shards."""

    @abc.abstractmethod
    def beside_rows(self) -> ContextManager[Any]:
        """A scope for stock ops on the rows that a lookup has read, such as pooling."""

    @abc.abstractmethod
    def beside_plans(self) -> ContextManager[Any]:
        """A scope for stock ops on a plan's inverse indices, which need not wait for the host."""

    @abc.abstractmethod
    def group(self, requests: Sequence[Request], shards: int = 1) -> list[Groups]:
        """Finds the distinct ids of each request, padding left out."""

    @abc.abstractmethod
    def expand(self, expansions: Sequence[Expansion]) -> list[tf.Tensor]:
        """Computes each expansion, with dense gradients for its `rows` and `weights`."""

    @abc.abstractmethod
    def expand_plans(self, expansions: Sequence[Expansion]) -> list[tf.Tensor]:
        """`expand` for plans, none of whose inverse indices is negative."""
