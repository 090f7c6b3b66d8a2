"""The lookups of one layer, or of many in as few ops as they allow."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Sequence

import tensorflow as tf

from mxrec import compat
from mxrec.compat.keras import models
from mxrec.compat.keras.versions import IS_KERAS_3
from mxrec.config import checks
from mxrec.embedding.lookup.plans import Plan
from mxrec.embedding.lookup.reader import Query, Reader, answer, is_substituted
from mxrec.keras import inputs, replicas, running
from mxrec.runtime import tensors
from mxrec.sharding.strategies import check_strategy

WANTED_IDS = 'int64, int32 or strings, as from keras.Input(shape, dtype="int64")'


class Feature(NamedTuple):
    layer: Any
    ids: Any
    weights: Any
    count: Any = True


class Found:
    """A layer's result, which a collection hands to the layer's own call."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows


def read(features: Sequence[Feature], now: Any, training: Any) -> list[Any]:
    """Each feature's result."""
    first = features[0].layer.rows.inner
    check_context(first.about, features[0].ids)
    training = running.is_training() if training is None else training
    training = checks.boolean(f"{first.about}training", training)
    guessed = models.is_guessing_inputs()
    with first.scope("lookup"):
        if tf.is_tensor(now):
            now = tf.cast(now, tf.int64) if guessed else now
            now = now if now.shape.rank == 0 else tf.reduce_max(now)
        now = tensors.time(f"{first.about}now", now)
        queries = [_query(feature, now, training) for feature in features]
        waits = not tf.executing_eagerly() and not is_substituted()
        earlier = [each.layer.rows.proxy.earlier_updates() for each in features if waits]
        results: dict[int, Any] = {}
        for group in _groups(queries):
            with tf.control_dependencies(earlier), replicas.admitting_together(group):
                results.update(zip(map(id, group), answer(group)))
        return [_finish(f.layer, results[id(q)], training) for f, q in zip(features, queries)]


def is_guess(ids: Any) -> bool:
    """Whether they are floats that Keras has made up for ids, to learn a model's shapes."""
    return tf.is_tensor(ids) and ids.dtype.is_floating and models.is_guessing_inputs()


def _is_trainable(layer: Any) -> bool:
    return layer.trainable and layer.rows.trainable and not is_substituted()


def _query(feature: Feature, now: Any, training: bool) -> Query:
    layer, ids, weights, count = feature
    holder = layer.rows
    if tf.is_tensor(ids) and ids.dtype.is_floating:
        if not is_guess(ids):
            raise checks.refuse(f"{holder.inner.about}ids", WANTED_IDS, ids)
        ids = tf.cast(ids, tf.int64)
    training = training and _is_trainable(layer)
    proxy = holder.proxy
    on_rows = proxy.penalty and functools.partial(proxy.penalty.note, training)
    reader = Reader(
        holder.inner, training, now, layer.padding_id, lambda _: proxy.watch, on_rows, count
    )
    if isinstance(ids, Plan) and replicas.count() > 1:
        raise RuntimeError(
            f"{holder.inner.about}replicas cannot share a plan; leave out look_ahead"
        )
    reader, ids = reader.given(ids)
    return layer.query(reader, inputs.hashed(ids, layer.padding_id), weights)


def _groups(queries: Sequence[Query]) -> list[list[Query]]:
    """One group, unless layers that share a table differ in padding, counting or being frozen."""
    kinds: dict[Any, list[Any]] = {}
    groups: dict[int, list[Query]] = {}
    for query in sorted(queries, key=lambda query: not query.reader.counted):
        kind = query.reader.training, query.reader.counted, query.reader.padding_id
        seen = kinds.setdefault(query.reader.table, [])
        seen += [] if kind in seen else [kind]
        groups.setdefault(seen.index(kind), []).append(query)
    return list(groups.values())


def _finish(layer: Any, result: Any, training: bool) -> Any:
    def finish(rows: tf.Tensor) -> tf.Tensor:
        if not training and _is_trainable(layer):
            rows = layer.rows.proxy.watch_read_only(rows)
        return tf.cast(rows, layer.compute_dtype)

    return tf.ragged.map_flat_values(finish, result)


def check_context(prefix: str, ids: Any = None) -> None:
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise RuntimeError(
            f"{prefix}Keras layers need eager execution; in a session's graph, use "
            "mxrec.get_embedding_table and mxrec.embedding_lookup"
        )
    check_strategy(prefix)
    if IS_KERAS_3 and models.is_in_tf_keras_model(ids):
        raise RuntimeError(
            f"{prefix}it is a layer of Keras 3, in a model of Keras 2 (tf_keras); set "
            "TF_USE_LEGACY_KERAS=1 in the environment before TensorFlow is imported"
        )
    if tf.executing_eagerly():
        return
    if compat.in_xla():
        raise RuntimeError(f"{prefix}XLA cannot compile its lookups; pass jit_compile=False")
