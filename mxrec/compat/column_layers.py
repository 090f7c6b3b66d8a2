"""Where mxrec steps into the layers that use feature columns.

A linear model makes a categorical column's weights and looks them up by itself, with no call of the
column in between. So those two places are wrapped.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any, Callable, ContextManager, NamedTuple, Sequence

import tensorflow.compat.v1 as tf
import wrapt
from tensorflow.python.feature_column import feature_column as v1
from tensorflow.python.feature_column import feature_column_v2 as v2

from mxrec.compat.columns import Features, columns_of
from mxrec.compat.wrapping import Wrapper, wrap

_CANNED = "tensorflow_estimator.python.estimator.canned.linear"


class WeightedSum(NamedTuple):
    """A linear model's request for one categorical column's term.

    Attributes:
      variables: gives the weights that the model has made for this column, and for any others
        whose terms it asks for on the same features.
    """

    column: Any
    features: Features
    combiner: str
    variables: Callable[[], list[tuple[Any, Any]]]


def wrap_linear_models(
    building: Callable[[Sequence[Any]], ContextManager[None]],
    weighted_sum: Callable[[WeightedSum], tf.Tensor | None],
    check_sdca: Callable[[Sequence[Any]], None],
) -> None:
    """Call it once.

    Args:
      building: gives the scope in which a model makes the weights of these columns.
      weighted_sum: gives a column's term, or None to leave that to TensorFlow.
      check_sdca: is shown the columns that `LinearSDCA` is about to train.
    """

    def build(stock: Any, layer: Any, args: Any, kwargs: Any) -> Any:
        with building(columns_of(layer) or [layer._feature_column]):
            return stock(*args, **kwargs)

    def term(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
        given = _bound(stock, args, kwargs)
        column, state = given["column"], given.get("state_manager")

        def variables() -> list[tuple[Any, Any]]:
            if state is None:
                return [(column, given.get("weight_var"))]
            return [(c, state.get_variable(c, "weights")) for c in columns_of(state._layer)]

        features = Features(given.get("builder") or given["transformation_cache"], state)
        result = weighted_sum(WeightedSum(column, features, given["sparse_combiner"], variables))
        return stock(*args, **kwargs) if result is None else result

    def sdca(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
        check_sdca(_bound(stock, args, kwargs)["feature_columns"])
        return stock(*args, **kwargs)

    def wrap_layer(module: Any) -> None:
        if "_LinearModelLayer" in vars(module):  # It has moved from TensorFlow to the Estimators.
            wrap(module._LinearModelLayer, "build", build)

    def wrap_canned(module: Any) -> None:
        wrap_layer(module)
        wrap(module.LinearSDCA, "get_train_step", sdca)

    wrap(v1._FCLinearWrapper, "build", build)
    wrap_layer(v2)
    for module in (v1, v2):
        wrap(module, "_create_categorical_column_weighted_sum", term)
    if hasattr(tf, "estimator"):
        wrapt.register_post_import_hook(wrap_canned, _CANNED)


def wrap_feature_layers(keras: Any, made: Callable[[Any, Sequence[Any]], None]) -> None:
    """Shows `made` each new `DenseFeatures` or `SequenceFeatures`, and its columns."""

    def init(stock: Any, layer: Any, args: Any, kwargs: Any) -> None:
        stock(*args, **kwargs)
        made(layer, columns_of(layer))

    bases = keras.layers.DenseFeatures.__mro__
    wrap(next(base for base in bases if base.__name__ == "_BaseFeaturesLayer"), "__init__", init)


def wrap_keras_sessions(layer: Any, function: Wrapper, get_values: Wrapper) -> None:
    """Wraps how this layer's Keras runs a session: for a model's steps, and to read its weights."""
    modules = (base.__module__ for base in type(layer).__mro__)
    engine = next((module for module in modules if ".engine." in module), None)
    if engine is not None:
        backend = sys.modules[f"{engine.partition('.engine.')[0]}.backend"]
        wrap(backend, "function", function)
        wrap(backend, "batch_get_value", get_values)


def _bound(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(inspect.signature(function).bind(*args, **kwargs).arguments)
