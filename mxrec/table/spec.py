"""A table's arguments: their defaults, their checks, and the shard that they describe."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, Callable, Mapping

import tensorflow.compat.v1 as tf

from mxrec.runtime import checks
from mxrec.specs.shard import MOST_DIM, ON_FULL, ShardSpec, check_name
from mxrec.table import first_values
from mxrec.table.weights import Weights, check_weights

_FEWEST_WAITING_IDS = 65_536


class EmbDistributionStrategy(str, enum.Enum):
    """How a table is spread over ranks: sharded by id (`MP`), or copied to each (`DP`)."""

    MP = "MP"
    DP = "DP"


@dataclasses.dataclass(frozen=True)
class TableSpec:
    """The checked arguments of `get_embedding_table`."""

    name: str
    dimension: int
    device_vocabulary_size: int
    initializer: Any = None
    key_dtype: tf.DType = dataclasses.field(default_factory=lambda: tf.int64)
    value_dtype: tf.DType = dataclasses.field(default_factory=lambda: tf.float32)
    distribution_strategy: str = "MP"
    min_used_times: int | None = None
    max_cold_secs: int | None = None
    on_full: str = "default"
    default_value: float = 0.0
    max_norm: float | None = None
    trainable: bool = True
    admission_capacity: int | None = None
    weights: Weights | None = None

    def shard(self, rank: int, ranks: int, seed: int) -> ShardSpec:
        part, parts = (rank, ranks) if self.distribution_strategy == "MP" else (0, 1)
        capacity = -(-self.device_vocabulary_size // parts)
        if self.admission_capacity is None:
            admission_capacity = max(capacity, _FEWEST_WAITING_IDS)
        else:
            admission_capacity = -(-self.admission_capacity // parts)
        return ShardSpec(
            name=self.name,
            dim=self.dimension,
            capacity=capacity,
            admission_capacity=admission_capacity,
            min_used_times=(self.min_used_times or 0) if self.trainable else 0,
            max_cold_secs=(self.max_cold_secs or 0) if self.trainable else 0,
            on_full=self.on_full,
            default_value=self.default_value,
            first_values=first_values.describe(
                f"{checks.about(self.name)}initializer",
                self.initializer,
                (self.device_vocabulary_size, self.dimension),
                seed,
            ),
            part=part,
            parts=parts,
            weights=None if self.weights is None else self.weights.owned_by(part, parts, capacity),
        )

    def differences(self, other: TableSpec) -> list[str]:
        """The names of the arguments that differ."""
        mine, theirs = (
            {**vars(spec), "initializer": first_values.identity(spec.initializer)}
            for spec in (self, other)
        )
        return [key for key in (*CONFIGURABLE, "weights") if mine[key] != theirs[key]]


_Check = Callable[[str, Any], Any]


def _optional(check: _Check) -> _Check:
    return lambda what, value: None if value is None else check(what, value)


def _integer(low: int, high: int) -> _Check:
    return lambda what, value: checks.integer(what, value, low, high)


def _dtype(wanted: tf.DType) -> _Check:
    def check(what: str, value: Any) -> tf.DType:
        try:
            matches = isinstance(value, (tf.DType, str, type)) and tf.as_dtype(value) == wanted
        except TypeError:
            matches = False
        if not matches:
            raise checks.refuse(what, f"tf.{wanted.name}", value)
        return wanted

    return check


def _strategy(what: str, value: Any) -> str:
    plain = value.value if isinstance(value, EmbDistributionStrategy) else value
    return checks.choice(what, plain, [strategy.value for strategy in EmbDistributionStrategy])


_CHECKS: dict[str, _Check] = {
    "dimension": _integer(1, MOST_DIM),
    "device_vocabulary_size": _integer(1, 10**9),
    "initializer": first_values.check,
    "key_dtype": _dtype(tf.int64),
    "value_dtype": _dtype(tf.float32),
    "distribution_strategy": _strategy,
    "min_used_times": _optional(_integer(0, 2**31 - 1)),
    "max_cold_secs": _optional(_integer(0, 2**64 - 1)),
    "on_full": lambda what, value: checks.choice(what, value, ON_FULL),
    "default_value": checks.number,
    "max_norm": _optional(lambda what, value: checks.number(what, value, 0, open_low=True)),
    "trainable": checks.boolean,
    "admission_capacity": _optional(_integer(1, 2**31 - 1)),
}
CONFIGURABLE = tuple(_CHECKS)


def check_configured(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Checks some of a table's arguments, and gives their plain values."""
    prefix = checks.about(check_name(name))
    for key in arguments:
        checks.choice(f"{prefix}an argument", key, CONFIGURABLE)
    return {key: _CHECKS[key](prefix + key, value) for key, value in arguments.items()}


def make_spec(name: str, arguments: Mapping[str, Any]) -> TableSpec:
    rest = {"initializer": None, **arguments}
    given = rest.pop("weights", None)
    checked = check_configured(name, rest)
    for key in ("dimension", "device_vocabulary_size"):
        if key not in checked:
            raise ValueError(
                f"{checks.about(name)}{key} is missing; pass it, or set it under "
                f'[mxrec.tables."{name}"] in the config file'
            )
    rows = check_weights(f"{checks.about(name)}weights", given, checked["dimension"])
    return TableSpec(name, **checked, weights=rows)
