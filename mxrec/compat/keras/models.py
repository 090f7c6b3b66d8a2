"""Where mxrec steps into a Keras model's life: its inputs, copies, weights, files and reports.

Each `wrap_` function installs a `wrapping.Wrapper`. Methods are wrapped where they are public.
Keras's public functions are not, as a program may have imported them by name before mxrec could:
for those, the private function that they call is wrapped.
"""

from __future__ import annotations

import importlib
import inspect
import operator
import sys
import threading
import types
import weakref
from typing import Any, Callable, Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from mxrec.compat.keras.versions import IS_KERAS_3, ROOT, keras
from mxrec.compat.wrapping import Wrapper, wrap

HAS_KERAS_FILES = hasattr(keras.layers.Layer, "save_own_variables")
_thread = threading.local()


def _module(*names: str) -> Any:
    """The first of these modules that this Keras has loaded."""
    return next(sys.modules[f"{ROOT}.{n}"] for n in names if f"{ROOT}.{n}" in sys.modules)


_Functional = _module("models.functional", "engine.functional").Functional
_saving: Any = importlib.import_module(f"{ROOT}.saving.saving_lib") if HAS_KERAS_FILES else None


# Inputs.

# The `InputLayer`s that `declare_ids` has made. They have only a first call to go by.
_implicit: weakref.WeakSet[Any] = weakref.WeakSet()

# Given a model, one of its `keras.Input`s and a value for that, it gives the value to go on with.
InputCheck = Callable[[Any, Any, Any], Any]


def wrap_input_casts(check: InputCheck) -> None:
    """Shows `check` each value that a functional or sequential model is about to cast."""

    def keras_2(wrapped: Any, model: Any, arguments: Any, keywords: Any) -> Any:
        given, declared = _bound(wrapped, arguments, keywords).values()
        return wrapped(check(model, declared, given), declared)

    def keras_3(wrapped: Any, model: Any, arguments: Any, keywords: Any) -> Any:
        given = first_argument(arguments, keywords)
        if len(given) == 1 and _is_passed_on(model._inputs[0], given[0]):
            return list(given)
        return wrapped([check(model, *pair) for pair in zip(model._inputs, given)])

    def sequential(wrapped: Any, model: Any, arguments: Any, keywords: Any) -> Any:
        """It casts floats to its input's dtype before the functional model in it sees them."""
        inner = model._functional
        given = first_argument(arguments, keywords)
        if inner is not None and "float" in str(getattr(given, "dtype", "")):
            checked = check(inner, inner._inputs[0], given)
            arguments = [checked if each is given else each for each in arguments]
            keywords = {key: checked if each is given else each for key, each in keywords.items()}
        return wrapped(*arguments, **keywords)

    if IS_KERAS_3:
        wrap(_Functional, "_convert_inputs_to_tensors", keras_3)
        wrap(keras.Sequential, "__call__", sequential)
    else:
        wrap(_Functional, "_conform_to_reference_input", keras_2)


def _is_passed_on(declared: Any, given: Any) -> bool:
    """An implicit input takes both strings and integers, as the layer behind it does."""
    if declared._keras_history[0] not in _implicit or not isinstance(given, tf.Tensor):
        return False
    return (given.dtype == tf.string) != (declared.dtype == "string")


def wrap_first_calls(note: Callable[[Any, Any], None], takes_ids: Callable[[Any], bool]) -> None:
    """Keras 3 records the shapes that a model is called with, and guesses that they hold floats.

    Args:
      note: is given a model and its inputs before each call.
      takes_ids: whether a layer does. A `Sequential` that starts with it gets an input of ids.
    """

    def declare_ids(model: Any, shape: Any, dtype: str) -> None:
        first = model._layers[:1] if isinstance(model, keras.Sequential) else []
        is_one_shape = isinstance(shape, (tuple, list, tf.TensorShape)) and not any(
            map(tf.nest.is_nested, shape)
        )
        if is_one_shape and any(map(takes_ids, first)):
            layer = keras.layers.InputLayer(batch_shape=tuple(shape), dtype=dtype)
            model._layers = [layer, *model._layers]
            _implicit.add(layer)

    def maybe_build(wrapped: Any, model: Any, arguments: Any, keywords: Any) -> Any:
        given = arguments[0].first_arg
        if not model.built and getattr(given, "dtype", None) in ("string", tf.string):
            declare_ids(model, given.shape, "string")
        if not is_guessing_inputs():
            note(model, given)
        return wrapped(*arguments, **keywords)

    def build(wrapped: Any, model: Any, arguments: Any, keywords: Any) -> Any:
        declare_ids(model, first_argument(arguments, keywords), "int64")
        return wrapped(*arguments, **keywords)

    def build_on_floats(wrapped: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        before, _thread.is_guessing = is_guessing_inputs(), True
        try:
            return wrapped(*arguments, **keywords)
        finally:
            _thread.is_guessing = before

    if IS_KERAS_3:
        wrap(keras.Model, "_maybe_build", maybe_build)
        wrap(keras.Sequential, "build", build)
    else:  # `load_model` builds a subclassed model from the shapes of its inputs.
        wrap(keras.Model, "build", build_on_floats)


def leave_batch_size_open(applies: Callable[[Any], bool]) -> None:
    """A `Sequential` of Keras 2 with no `Input` takes the shape of its first call for good.

    TensorFlow 2.6 then forces that on later batches. Keras's own `Embedding` declares an input.
    """

    def build(wrapped: Any, model: Any, arguments: Any, keywords: Any) -> Any:
        shape, *rest = arguments
        is_first = model._inferred_input_shape is None and not model._use_legacy_deferred_behavior
        is_one_shape = shape is not None and not isinstance(shape, dict)
        if is_first and is_one_shape and applies(model) and tuple(shape):
            shape = (None, *shape[1:])
        return wrapped(shape, *rest, **keywords)

    if not IS_KERAS_3:
        wrap(keras.Sequential, "_build_graph_network_for_inferred_shape", build)


def recorded_inputs(model: Any) -> Any:
    """The specs of a model's first inputs, which only Keras 2 records."""
    return None if IS_KERAS_3 else model._saved_model_inputs_spec


def is_guessing_inputs() -> bool:
    """Whether Keras is calling with made-up tensors, whose dtype it may only have guessed."""
    if not IS_KERAS_3:
        return getattr(_thread, "is_guessing", False)
    return _module("backend.common.symbolic_scope").in_symbolic_scope()


def is_in_tf_keras_model(inputs: Any) -> bool:
    """Whether the package `tf_keras` has made these inputs, or is calling one of its layers."""
    layers = sys.modules.get("tf_keras.src.engine.base_layer_utils")
    if layers is None:
        return False
    return layers.call_context().in_call or type(inputs).__module__.startswith("tf_keras.")


def nodes_of(model: Any) -> Iterator[tuple[Any, Sequence[Any], Sequence[Any]]]:
    """Each call in a functional model, from its outputs back: the layer, its inputs and outputs."""
    for _, nodes in sorted(model._nodes_by_depth.items()):
        for node in nodes:
            if IS_KERAS_3:
                yield node.operation, node.input_tensors, node.outputs
            else:
                yield node.layer, node.keras_inputs, tf.nest.flatten(node.outputs)


def wrap_loops(wrapper: Wrapper) -> None:
    """The methods that call a model in a `tf.function`."""
    on_batch = [f"{kind}_on_batch" for kind in ("train", "test", "predict")]
    for name in ("fit", "evaluate", "predict", *on_batch):
        wrap(keras.Model, name, wrapper)


# Copies.


def wrap_copying(wrapper: Wrapper) -> None:
    """All that makes a model's layers from their configs."""
    for kind in (keras.Model, keras.Sequential, _Functional):
        if "from_config" in vars(kind):
            wrap(kind, "from_config", wrapper)
    cloning = inspect.getmodule(keras.models.clone_model)
    wrap(cloning, "_clone_functional_model", wrapper)
    wrap(cloning, "_clone_sequential_model", wrapper)
    if HAS_KERAS_FILES:
        wrap(_saving, "deserialize_keras_object", wrapper)
        wrap(_module("saving.serialization_lib"), "deserialize_keras_object", wrapper)


def wrap_weights(get_weights: Wrapper, set_weights: Wrapper) -> None:
    wrap(keras.layers.Layer, "get_weights", get_weights)
    wrap(keras.layers.Layer, "set_weights", set_weights)


def weights_by_array(layer: Any) -> list[Any]:
    """The weight of each array that `set_weights` takes. In Keras 2, a vocabulary has several."""
    return [each for each in layer.weights for _ in range(getattr(each, "num_tensors", 1))]


# Files.


def wrap_files(save: Wrapper, load_weights: Wrapper) -> None:
    """The functions of a model and a path behind `.keras` and `.weights.h5` files."""
    if HAS_KERAS_FILES:
        wrap(_saving, "save_model", save)
        wrap(_saving, "save_weights_only", save)
        wrap(_saving, "load_weights_only", load_weights)


def wrap_legacy_h5(refuse: Callable[[Any], None]) -> None:
    """Shows `refuse` a model before a file of the legacy .h5 format is opened for it."""

    def save_model(wrapped: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        refuse(_bound(wrapped, arguments, keywords)["model"])
        return wrapped(*arguments, **keywords)

    def save_weights(wrapped: Any, model: Any, arguments: Any, keywords: Any) -> Any:
        given = _bound(wrapped, arguments, keywords)
        path, kind = str(given["filepath"]), str(given.get("save_format")).lower().strip()
        is_h5 = path.endswith((".h5", ".hdf5", ".keras")) or kind in ("h5", "hdf5", "keras")
        if is_h5 and not (HAS_KERAS_FILES and path.endswith(".weights.h5")):
            refuse(model)
        return wrapped(*arguments, **keywords)

    names = ("legacy.saving.legacy_h5_format", "saving.legacy.hdf5_format", "saving.hdf5_format")
    wrap(_module(*names), "save_model_to_hdf5", save_model)
    if not IS_KERAS_3:
        wrap(keras.Model, "save_weights", save_weights)


def add_to_saves(
    for_files: Callable[[Any], Iterable[tuple[str, Any]]],
    for_checkpoints: Callable[[Any], Iterable[tuple[str, Any]]],
) -> None:
    """Has saves reach more of a layer's children. Each function gives a layer's, with their names.

    Object checkpoints need that only in Keras 3, which hides a layer's lists and dicts from them.
    """

    def walk(wrapped: Any, _: Any, arguments: Any, keywords: Any) -> Iterator[tuple[str, Any]]:
        yield from wrapped(*arguments, **keywords)
        if isinstance(arguments[0], keras.layers.Layer):
            yield from for_files(arguments[0])

    def children(wrapped: Any, layer: Any, arguments: Any, keywords: Any) -> dict[str, Any]:
        return {**dict(for_checkpoints(layer)), **wrapped(*arguments, **keywords)}

    if HAS_KERAS_FILES:
        wrap(_saving, "_walk_saveable" if IS_KERAS_3 else "_walk_trackable", walk)
    if IS_KERAS_3:
        wrap(keras.layers.Layer, "_trackable_children", children)


def stored_arrays(store: Any) -> dict[str, Any]:
    """A layer's arrays by name. Those in a file of HDF5 are not read yet, unlike the store's."""
    group, names = hdf5_group(store), store.keys()
    if group is None:
        return {name: store[name] for name in names}
    # This refuses links to other files, in the releases whose stores do.
    get = getattr(_saving, "safe_get_h5_dataset", operator.getitem)
    arrays = {name: get(group, name) for name in names}
    # What another tool has compressed may fail to be read, and must do so before a table changes.
    return {
        name: array if array.chunks is None and array.shape else np.asarray(array[()])
        for name, array in arrays.items()
    }


def hdf5_group(store: Any) -> Any:
    """The group behind a layer's store once it has an entry, if the file is one of HDF5."""
    store = store._h5_entry_group if type(store).__name__ == "H5IOStore" else store
    return store if hasattr(store, "create_dataset") else None


def wrap_export(wrapper: Wrapper) -> None:
    if hasattr(keras.Model, "export"):
        wrap(keras.Model, "export", wrapper)


# Reports.


def wrap_summary(summary: Wrapper, shape_of: Callable[[Any], Sequence[int] | None]) -> None:
    """`shape_of` gives the shape that a weight is to be counted with, if that is not its own."""

    def count(wrapped: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        weights = first_argument(arguments, keywords)
        counted = {}
        for weight in weights:
            shape = shape_of(weight)
            like = shape and types.SimpleNamespace(shape=tf.TensorShape(shape), dtype=weight.dtype)
            counted[id(weight)] = like or weight
        return wrapped(list(counted.values()))

    wrap(keras.Model, "summary", summary)
    counting = _module("utils.summary_utils", "utils.layer_utils")
    for name in ("count_params", "weight_memory_size"):
        if hasattr(counting, name):
            wrap(counting, name, count)


def wrap_projector(log: Callable[[Any, str], bool]) -> None:
    """When `TensorBoard` is to log embeddings, `log` gets its model and the projector's folder.

    `log` says whether it has found any tables.
    """

    def log_embeddings(wrapped: Any, callback: Any, arguments: Any, keywords: Any) -> None:
        found = log(callback.model, callback._log_write_dir)
        # Keras saves all weights for the projector, which would copy each table whole.
        if not found or any(isinstance(x, keras.layers.Embedding) for x in callback.model.layers):
            wrapped(*arguments, **keywords)

    wrap(keras.callbacks.TensorBoard, "_log_embeddings", log_embeddings)


def first_argument(arguments: Any, keywords: Any) -> Any:
    """Of a call of a function that takes one."""
    return next(iter([*arguments, *keywords.values()]), None)


def _bound(function: Any, arguments: Any, keywords: Any) -> dict[str, Any]:
    return dict(inspect.signature(function).bind(*arguments, **keywords).arguments)
