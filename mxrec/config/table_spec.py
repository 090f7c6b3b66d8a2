"""A table's options: their defaults, their checks, and the shard that they describe."""

from __future__ import annotations

import dataclasses
import enum
import os
import re
from typing import Any, Callable, Tuple, Union

import numpy as np

from mxrec.config import checks

Row = Union[float, Tuple[float, ...]]  # One number stands for all of a row's.

MOST_DIM = 512
MOST_ROWS = 10**9
STATS = (
    "size",
    "capacity",
    "bytes",
    "lookups",
    "hits",
    "admitted",
    "rejected",
    "overflowed",
    "evicted",
    "nonfinite",
    "read_lookups",
    "read_misses",
    "host_hits",
    "ssd_hits",
)
STATUSES = ("absent", "waiting", "present")  # Of an id. The core gives a place in this.
ON_FULL = ("default", "lru", "lfu", "error")  # Each is in cpp/core/index/policies.h.
STORAGE_DTYPES = ("float32", "bfloat16")
_FEWEST_CANDIDATES = 65_536


def check_name(name: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[0-9A-Za-z_.-]{1,128}", name):
        raise checks.refuse("a table's name", "1 to 128 characters of 0-9 A-Z a-z _ . -", name)
    return str(name)


@dataclasses.dataclass(frozen=True)
class InitialValues:
    """How a new id gets its row.

    A random distribution gives `center + scale * x`, where `x` depends on the seed, the table's
    name and the id alone. `"block"` hands out the rows of `block()`, a `[k, dim]` tensor, in turn.
    So does `"matrix"`, but for the ids from 0 to `k - 1`, which get the row of their number.
    """

    distribution: str
    center: float = 0.0
    scale: float = 1.0
    seed: int = 0
    block: Callable[[], Any] | None = None
    salt: str = ""  # If given, it takes the place of the table's name in the random numbers.


@dataclasses.dataclass(frozen=True)
class ShardSpec:
    """One rank's share of a table: number `shard` of `shards`. All values are checked.

    Its plain fields, and those of `initial_values`, reach the core by their names: see
    cpp/core/table/options.h. `capacity` includes the rows of the lower tiers.
    """

    name: str
    dim: int
    capacity: int
    admission_capacity: int
    min_used_times: int
    max_cold_secs: int
    on_full: str
    default_value: Row
    initial_values: InitialValues
    shard: int = 0
    shards: int = 1
    # The ids and rows that a new shard gets from its init op.
    weights: tuple[np.ndarray, np.ndarray] | None = dataclasses.field(default=None, compare=False)
    host_capacity: int = 0
    disk_capacity: int = 0
    folder: bytes = b""
    storage_dtype: str = "float32"
    rounding_seed: int = 0
    preallocate: bool = True

    @property
    def top_capacity(self) -> int:
        return self.capacity - self.host_capacity - self.disk_capacity

    @property
    def about(self) -> str:
        return checks.about(self.name)


class EmbDistributionStrategy(str, enum.Enum):
    """How a table is spread over ranks: sharded by id (`MP`), or copied to each (`DP`).

    >>> copied = mxrec.EmbDistributionStrategy.DP
    >>> table = mxrec.get_embedding_table("country", 8, 300, distribution_strategy=copied)
    >>> table.dist_strategy == "DP"
    True
    """

    MP = "MP"
    DP = "DP"


@dataclasses.dataclass(frozen=True)
class TableSpec:
    """The checked arguments of `get_embedding_table`."""

    name: str
    dimension: int
    device_vocabulary_size: int
    initializer: Any = None
    key_dtype: Any = "int64"
    value_dtype: Any = "float32"
    distribution_strategy: str = "MP"
    min_used_times: int | None = None
    max_cold_secs: int | None = None
    on_full: str = "error"
    default_value: Row = 0.0
    max_norm: float | None = None
    trainable: bool = True
    admission_capacity: int | None = None
    weights: Any = None  # A `table.weights.Weights`.
    host_vocabulary_size: int = 0
    ssd_vocabulary_size: int = 0
    ssd_data_path: str | None = None
    storage_dtype: str = "float32"
    preallocate: bool = True

    def __post_init__(self) -> None:
        about = checks.about(self.name)
        if self.capacity > MOST_ROWS:
            sizes = "device_vocabulary_size, host_vocabulary_size and ssd_vocabulary_size"
            raise checks.refuse(f"{about}the sum of {sizes}", f"at most {MOST_ROWS}", self.capacity)
        if isinstance(self.default_value, tuple) and len(self.default_value) != self.dimension:
            wanted = f"a number, or a vector of {self.dimension}"
            raise checks.refuse(f"{about}default_value", wanted, self.default_value)
        if self.ssd_vocabulary_size and self.ssd_data_path is None:
            raise ValueError(
                f"{about}ssd_vocabulary_size needs a place; set ssd_data_path to a folder on a "
                "local disk"
            )

    @property
    def capacity(self) -> int:
        """The most rows over all ranks and tiers."""
        return self.device_vocabulary_size + self.host_vocabulary_size + self.ssd_vocabulary_size

    def shard(
        self, rank: int, ranks: int, initial_values: InitialValues, seed: int = 0
    ) -> ShardSpec:
        shard, shards = (rank, ranks) if self.distribution_strategy == "MP" else (0, 1)
        # Sums are rounded, not each size, so that a shard holds as many rows as a flat table's.
        on_top, in_memory, capacity = (
            -(-size // shards)
            for size in (
                self.device_vocabulary_size,
                self.capacity - self.ssd_vocabulary_size,
                self.capacity,
            )
        )
        if self.admission_capacity is None:
            admission_capacity = max(capacity, _FEWEST_CANDIDATES)
        else:
            admission_capacity = -(-self.admission_capacity // shards)
        return ShardSpec(
            name=self.name,
            dim=self.dimension,
            capacity=capacity,
            admission_capacity=admission_capacity,
            min_used_times=(self.min_used_times or 0) if self.trainable else 0,
            max_cold_secs=(self.max_cold_secs or 0) if self.trainable else 0,
            on_full=self.on_full,
            default_value=self.default_value,
            initial_values=initial_values,
            shard=shard,
            shards=shards,
            weights=None
            if self.weights is None
            else self.weights.owned_by(shard, shards, capacity),
            host_capacity=in_memory - on_top,
            disk_capacity=capacity - in_memory,
            folder=os.fsencode(os.path.abspath(self.ssd_data_path)) if self.ssd_data_path else b"",
            storage_dtype=self.storage_dtype,
            rounding_seed=seed,
            preallocate=self.preallocate,
        )


_Check = Callable[[str, Any], Any]


def _optional(check: _Check) -> _Check:
    return lambda what, value: None if value is None else check(what, value)


def _integer(low: int, high: int) -> _Check:
    return lambda what, value: checks.integer(what, value, low, high)


def _strategy(what: str, value: Any) -> str:
    plain = value.value if isinstance(value, EmbDistributionStrategy) else value
    return checks.choice(what, plain, [strategy.value for strategy in EmbDistributionStrategy])


def _folder(what: str, value: Any) -> str:
    if isinstance(value, (list, tuple)) and len(value) == 1:  # Rec SDK v1 takes a list.
        (value,) = value
    if isinstance(value, (list, tuple)) or "://" in checks.path(what, value):
        raise checks.refuse(what, "one folder on a local disk", value)
    return checks.path(what, value)


def _row(what: str, value: Any) -> Row:
    plain = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(plain, (list, tuple)):
        return tuple(checks.number(f"each number of {what}", each) for each in plain)
    return checks.number(what, plain)


def _storage_dtype(what: str, value: Any) -> str:
    return checks.choice(what, getattr(value, "name", value), STORAGE_DTYPES)  # Or a tf.DType.


# `table.arguments` checks the rest, which takes TensorFlow.
PLAIN_CHECKS: dict[str, _Check] = {
    "dimension": _integer(1, MOST_DIM),
    "device_vocabulary_size": _integer(1, MOST_ROWS),
    "distribution_strategy": _strategy,
    "min_used_times": _optional(_integer(0, 2**31 - 1)),
    "max_cold_secs": _optional(_integer(0, 2**64 - 1)),
    "on_full": lambda what, value: checks.choice(what, value, ON_FULL),
    "default_value": _row,
    "max_norm": _optional(lambda what, value: checks.number(what, value, 0, open_low=True)),
    "trainable": checks.boolean,
    "admission_capacity": _optional(_integer(1, 2**31 - 1)),
    "host_vocabulary_size": _integer(0, MOST_ROWS),
    "ssd_vocabulary_size": _integer(0, MOST_ROWS),
    "ssd_data_path": _optional(_folder),
    "storage_dtype": _storage_dtype,
    "preallocate": checks.boolean,
}
CONFIGURABLE = tuple(
    field.name for field in dataclasses.fields(TableSpec) if field.name not in ("name", "weights")
)
