"""What a back end needs to know to make a shard, and the limits of those values."""

from __future__ import annotations

import dataclasses
import re
from typing import Any, Callable

import numpy as np

from mxrec.runtime import checks

MOST_DIM = 512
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
)
ON_FULL = ("default", "lru", "lfu", "error")
DISTRIBUTIONS = ("block", "uniform", "normal", "truncated_normal", "matrix")


def check_name(name: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[0-9A-Za-z_.-]{1,128}", name):
        raise checks.refuse("a table's name", "1 to 128 characters of 0-9 A-Z a-z _ . -", name)
    return str(name)


@dataclasses.dataclass(frozen=True)
class FirstValues:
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


@dataclasses.dataclass(frozen=True)
class ShardSpec:
    """One rank's share of a table: shard number `part` of `parts`. All values are checked."""

    name: str
    dim: int
    capacity: int
    admission_capacity: int
    min_used_times: int
    max_cold_secs: int
    on_full: str
    default_value: float
    first_values: FirstValues
    part: int = 0
    parts: int = 1
    # The ids and rows that a new shard gets from its init op.
    weights: tuple[np.ndarray, np.ndarray] | None = dataclasses.field(default=None, compare=False)

    @property
    def about(self) -> str:
        return checks.about(self.name)
