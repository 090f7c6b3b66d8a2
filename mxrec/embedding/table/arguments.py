"""Checks the arguments of `get_embedding_table`, and makes a `TableSpec` of them."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Mapping, Sequence

import tensorflow.compat.v1 as tf

from mxrec.config import checks
from mxrec.config.table_spec import CONFIGURABLE, PLAIN_CHECKS, ShardSpec, TableSpec, check_name
from mxrec.embedding.table import initial_values
from mxrec.embedding.table.weights import check_weights


def _dtype(wanted: tf.DType) -> Callable[[str, Any], tf.DType]:
    def check(what: str, value: Any) -> tf.DType:
        try:
            matches = isinstance(value, (tf.DType, str, type)) and tf.as_dtype(value) == wanted
        except TypeError:
            matches = False
        if not matches:
            raise checks.refuse(what, f"tf.{wanted.name}", value)
        return wanted

    return check


_CHECKS = {
    **PLAIN_CHECKS,
    "initializer": initial_values.check,
    "key_dtype": _dtype(tf.int64),
    "value_dtype": _dtype(tf.float32),
}


def check_configured(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Checks some of a table's arguments, and gives their plain values."""
    prefix = checks.about(check_name(name))
    for key in arguments:
        checks.choice(f"{prefix}an argument", key, CONFIGURABLE)
    return {key: _CHECKS[key](prefix + key, value) for key, value in arguments.items()}


def make_spec(name: str, arguments: Mapping[str, Any]) -> TableSpec:
    rest = {"initializer": None, "key_dtype": tf.int64, "value_dtype": tf.float32, **arguments}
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


def shard_specs(
    spec: TableSpec, seed: int, seeding: initial_values.Seeding, numbers: Sequence[int], count: int
) -> list[ShardSpec]:
    """The shards with these numbers, of `count`. `seed` is that of bfloat16's rounding."""
    what = f"{checks.about(spec.name)}initializer"
    shape = spec.capacity, spec.dimension
    values = initial_values.describe(what, spec.initializer, shape, seeding)
    weights = initial_values.with_matrix(what, values, spec.weights)
    whole = dataclasses.replace(spec, weights=weights)
    return [whole.shard(number, count, values, seed) for number in numbers]


def differences(one: TableSpec, other: TableSpec) -> list[str]:
    """The names of the arguments that differ."""
    mine, theirs = (
        {**vars(spec), "initializer": initial_values.identity(spec.initializer)}
        for spec in (one, other)
    )
    return [key for key in (*CONFIGURABLE, "weights") if mine[key] != theirs[key]]
