"""The export of a Keras model: one trace of it, in which lookups read frozen tables."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from mxrec.compat.keras import models
from mxrec.compat.keras.versions import declared_input, keras, spec_of
from mxrec.compat.tracking import Trackable
from mxrec.config import checks
from mxrec.embedding.lookup.plans import Plan, PlanSpec
from mxrec.embedding.lookup.reader import Read, substituting
from mxrec.embedding.table.table import InnerTable
from mxrec.format.aligned import ALIGNMENT
from mxrec.keras.followed import FollowedWeights
from mxrec.keras.holder import has_tables
from mxrec.runtime.scopes import HOST
from mxrec.serving import graphs, updatable, updating
from mxrec.serving.frozen import FrozenTable
from mxrec.serving.layouts import Options
from mxrec.serving.publishing import Rows, Servable, publish
from mxrec.serving.signatures import dense_components

_SPECS = (tf.TensorSpec, tf.SparseTensorSpec, tf.RaggedTensorSpec)
_TENSORS = (tf.Tensor, tf.SparseTensor, tf.RaggedTensor, Plan)

# The specs of what each model of Keras 3 was first called with.
_first_inputs: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def export_saved_model(
    model: keras.Model,
    export_dir: Any,
    input_signature: Any = None,
    *,
    updatable: bool = False,
    quantize: str | None = None,
    assets_extra: Mapping[str, Any] | None = None,
) -> None:
    """Writes a SavedModel of stock TensorFlow ops that gives what `model.predict` gives.

    The loaded object has `serve(inputs)`, which takes and gives what the model does, and the
    signature `serving_default`, on named dense tensors. All ranks make the call, and rank 0 writes.

    Args:
      model: a Keras model.
      export_dir: a new or empty folder.
      input_signature: the model's input, with a `tf.TensorSpec`, `tf.RaggedTensorSpec` or
        `tf.SparseTensorSpec` for each tensor. The default comes from its `keras.Input`s or, for a
        subclassed model, from its first call, with a batch of any size.
      updatable, quantize, assets_extra: as for `mxrec.export_saved_model`.

    Raises:
      ValueError: an argument is wrong, the model's inputs are not known, or it needs an op that
        cannot be served.

    >>> import keras
    >>> ids = keras.Input((), dtype="int64", name="ids")
    >>> layer = mxrec.keras.layers.Embedding(2, 100, weights=([7], [[1.0, 2.0]]))
    >>> mxrec.keras.export_saved_model(keras.Model(ids, layer(ids)), "export")
    >>> loaded = tf.saved_model.load_v2("export")
    >>> loaded.serve(np.array([7, 8])).numpy().tolist()
    [[1.0, 2.0], [0.0, 0.0]]
    """
    publish(
        export_dir,
        None,
        lambda options: _KerasModel(model, input_signature, options),
        updatable=updatable,
        quantize=quantize,
        assets_extra=assets_extra,
    )


def in_place_of_keras(wrapped: Any, model: Any, arguments: Any, keywords: Any) -> None:
    """`model.export`. Its `input_signature` lists the model's arguments, of which there is one."""
    if not has_tables(model):
        return wrapped(*arguments, **keywords)
    given = dict(inspect.signature(wrapped).bind(*arguments, **keywords).arguments)
    checks.choice(
        "the format of a model with tables",
        given.get("format", "tf_saved_model"),
        ["tf_saved_model"],
    )
    specs = given.get("input_signature")
    if specs is not None:
        if not isinstance(specs, (list, tuple)) or len(specs) != 1:
            raise checks.refuse("input_signature", "a list that holds the model's one input", specs)
        specs = tf.nest.map_structure(_as_spec, specs[0])
    options = given.get("kwargs", {})
    return export_saved_model(model, given["filepath"], specs, **options)


def _as_spec(like: Any) -> Any:
    if isinstance(like, keras.layers.InputSpec):
        return tf.TensorSpec(like.shape, like.dtype or tf.float32, like.name)
    return spec_of(like) if isinstance(like, getattr(keras, "KerasTensor", ())) else like


def note_inputs(model: keras.Model, inputs: Any) -> None:
    if model not in _first_inputs and all(isinstance(x, _TENSORS) for x in tf.nest.flatten(inputs)):
        _first_inputs[model] = tf.nest.map_structure(tf.type_spec_from_value, inputs)


class _KerasModel(Servable):
    def __init__(self, model: Any, specs: Any, options: Options) -> None:
        if not isinstance(model, keras.Model):
            raise checks.refuse("model", "a Keras model", model)
        specs = _default_specs(model) if specs is None else specs
        if not all(isinstance(spec, _SPECS) for spec in tf.nest.flatten(specs)):
            raise checks.refuse("input_signature", "the model's input as tf.TensorSpecs", specs)
        self._options = options
        self._frozen: dict[InnerTable, FrozenTable] = {}

        @tf.function(autograph=False)
        def traced(inputs: Any) -> Any:
            with substituting(self._read), _inlining_functions():
                return model(inputs, training=False)

        serve = traced.get_concrete_function(specs)
        graph = serve.graph.as_graph_def()
        graphs.check_servable(graph, graph.node)
        self.tables = list(self._frozen)
        self._signatures = {"serving_default": _signature(serve, specs, _input_names(model, specs))}
        # Only what the trace reads is saved, which leaves out the optimizer.
        self._root = tf.Module()
        self._root.serve = tf.function(lambda inputs: serve(inputs), [specs], autograph=False)
        self._root.weights = list(serve.variables)
        self._root.tables = [dict(table.variables) for table in self._frozen.values()]
        self._root.vocabularies = _resources(model, serve.captured_inputs)
        self._dense: FollowedWeights | None = None
        if options.updatable and self.tables:
            self._add_updates(FollowedWeights(model, serve, list(self._frozen.values())))

    def _add_updates(self, dense: FollowedWeights) -> None:
        with tf.device(HOST):
            dense.build(_empty)
        for variable, value in dense.values():
            variable.assign(value)
        self._dense, self._root.dense = dense, dict(dense.variables)
        request = tf.TensorSpec([None], tf.string, "request")
        for name, signature in updating.signatures(list(self._frozen.values()), dense).items():
            function = tf.function(signature, autograph=False)
            self._signatures[name] = function.get_concrete_function(request)

    def _read(self, read: Read) -> tf.Tensor:
        if read.table not in self._frozen:
            with tf.init_scope(), tf.device(HOST):
                self._frozen[read.table] = updatable.exported_table(
                    read.table, self._options, _empty
                )
        return self._frozen[read.table].read(read)

    def write(self, path: str, rows: Rows) -> None:
        try:
            for table, frozen in self._frozen.items():
                for part, value in frozen.values(*rows(table)).items():
                    frozen.variables[part].assign(_shared(value), read_value=False)
            tf.saved_model.save(self._root, path, self._signatures)
            if self._dense:
                self._dense.rewire_saved(path)
        finally:
            # The traces that hold them may live on.
            for variable in (
                v for table in self._frozen.values() for v in table.variables.values()
            ):
                variable.assign(tf.zeros([0, *variable.shape[1:]], variable.dtype))


def _shared(array: np.ndarray) -> Any:
    """A tensor on the array's own memory, if possible. Newer TensorFlows would copy it twice."""
    if array.size and array.ctypes.data % ALIGNMENT == 0 and hasattr(array, "__dlpack__"):
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return array


def _empty(dtype: tf.DType, shape: list[Any], name: str) -> tf.Variable:
    return tf.Variable(tf.zeros([0, *shape[1:]], dtype), False, name=name, shape=shape)


@contextlib.contextmanager
def _inlining_functions() -> Iterator[None]:
    """A model's `tf.function` must neither reuse a trace of the live table nor keep this one."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def _resources(model: keras.Model, captured: Sequence[tf.Tensor]) -> list[Any]:
    """The model's lookup tables and the like that a trace reads.

    Keras 3 hides its dicts and lists from TensorFlow's own tracking, so this follows attributes.
    """
    handles, found = {id(handle) for handle in captured}, []
    seen, pending = {}, [model]
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Mapping):
            pending += item.values()
        elif isinstance(item, (list, tuple, set)):
            pending += item
        elif isinstance(item, Trackable):
            pending += getattr(item, "__dict__", {}).values()
        is_resource = isinstance(item, tf.saved_model.experimental.TrackableResource)
        if is_resource and id(item.resource_handle) in handles:
            found.append(item)
    return found


def _default_specs(model: keras.Model) -> Any:
    declared = declared_input(model)
    given = _first_inputs.get(model, models.recorded_inputs(model))
    if declared is not None:
        given = tf.nest.map_structure(spec_of, declared)
    if given is None:
        raise ValueError(
            f'the inputs of the model "{model.name}" are not known; call it once, or pass '
            "input_signature"
        )
    return tf.nest.map_structure(_of_any_batch, given)


def _of_any_batch(like: Any) -> Any:
    if isinstance(like, PlanSpec):
        _, like, _ = like.arguments()
    shape = [None, *like.shape[1:]] if len(like.shape) else []
    if isinstance(like, tf.RaggedTensorSpec):
        ragged = like.ragged_rank
        shape[1 : ragged + 1] = [None] * ragged
        return tf.RaggedTensorSpec(shape, like.dtype, ragged, like.row_splits_dtype)
    if isinstance(like, tf.SparseTensorSpec):
        return tf.SparseTensorSpec([None] * len(shape), like.dtype)
    return tf.TensorSpec(shape, like.dtype)


def _names(structure: Any, stem: str) -> list[str]:
    """A name for each leaf, in the order of `tf.nest.flatten`."""
    count = len(tf.nest.flatten(structure))
    if isinstance(structure, Mapping) and not any(map(tf.nest.is_nested, structure.values())):
        return [str(key) for key in sorted(structure)]
    return [f"{stem}_{index}" for index in range(count)]


def _input_names(model: keras.Model, specs: Any) -> list[str]:
    flat, names = tf.nest.flatten(specs), _names(specs, "input")
    declared = declared_input(model)
    if not isinstance(specs, Mapping) and declared is not None:
        names = [tensor.name for tensor in tf.nest.flatten(declared)]
    if len(names) != len(flat):
        raise checks.refuse("input_signature", f"one spec for each of {names}", specs)
    return [getattr(spec, "name", None) or name for spec, name in zip(flat, names)]


def _signature(serve: Any, specs: Any, names: Sequence[str]) -> Any:
    """`serve` on named dense tensors."""
    components = dense_components(zip(names, tf.nest.flatten(specs)))

    @tf.function(autograph=False)
    def serving_default(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = serve(tf.nest.pack_sequence_as(specs, tensors, expand_composites=True))
        return dense_components(zip(_names(outputs, "output"), tf.nest.flatten(outputs)))

    named = [tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in components.items()]
    return serving_default.get_concrete_function(*named)
