"""The private parts of `tf.train`'s optimizers, and the wraps of their public methods."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from typing import Any, Callable, Iterator, Mapping

import tensorflow.compat.v1 as tf
import wrapt
from tensorflow.python.ops import clip_ops, gradients_impl, variables
from tensorflow.python.training import optimizer as optimizer_module

from mxrec.compat.graphs import Variable
from mxrec.compat.wrapping import Wrapper, wrap

Optimizer = tf.train.Optimizer

# The modules of `OptimizerV2`, the one kind of Keras's optimizers that works in a session's graph.
_KERAS_MODULES = [
    f"{package}.optimizer_v2"
    for package in (
        *("tensorflow.python.keras.optimizer_v2", "tensorflow_core.python.keras.optimizer_v2"),
        *("keras.optimizer_v2", "keras.optimizers.optimizer_v2", "keras.optimizers.legacy"),
        *("keras.src.optimizers.legacy", "tf_keras.src.optimizers.legacy"),
    )
]
_SPARSE_UPDATES = ("_resource_apply_sparse", "_apply_sparse")
_DENSE_UPDATES = ("_resource_apply_dense", "_apply_dense")


def wrap_optimizers(
    minimize: Wrapper,
    any_apply: Wrapper,
    base_apply: Wrapper,
    get_updates: Wrapper,
    keras_apply: Wrapper,
) -> None:
    """Wraps `minimize`, the base class's `apply_gradients`, and outside that every class's.

    A subclass may have an `apply_gradients` that never calls the base class's, as BERT's has.
    Keras's optimizers get the last two, and `any_apply`, once the program has imported them.
    """

    def wrap_class(cls: type, **_: Any) -> None:
        if "apply_gradients" in vars(cls):
            wrap(cls, "apply_gradients", any_apply)

    def wrap_keras(module: Any) -> None:
        wrap(module.OptimizerV2, "get_updates", get_updates)
        wrap(module.OptimizerV2, "apply_gradients", keras_apply)
        wrap_class(module.OptimizerV2)

    wrap(Optimizer, "minimize", minimize)
    wrap(Optimizer, "apply_gradients", base_apply)
    for cls in _with_subclasses(Optimizer):
        wrap_class(cls)
    Optimizer.__init_subclass__ = classmethod(wrap_class)
    for name in _KERAS_MODULES:
        wrapt.register_post_import_hook(wrap_keras, name)


def _with_subclasses(cls: Any) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)


def wrap_norms(global_norm: Wrapper, clip_by_norm: Wrapper) -> None:
    """Wraps those functions under each of their names. `clip_by_global_norm` calls the first."""
    _wrap_everywhere("global_norm", clip_ops.global_norm, global_norm)
    _wrap_everywhere("clip_by_norm", clip_ops.clip_by_norm, clip_by_norm)


def wrap_gradients(wrapper: Wrapper) -> None:
    """Wraps `tf.gradients` of both APIs. An optimizer's `compute_gradients` calls it too."""
    for function in (gradients_impl.gradients, gradients_impl.gradients_v2):
        _wrap_everywhere("gradients", function, wrapper)


def wrap_initializers(optimizer_variables: Wrapper, variables_initializer: Wrapper) -> None:
    """`tf.global_variables_initializer` does not come through the second."""
    wrap(Optimizer, "variables", optimizer_variables)
    function = variables.variables_initializer
    _wrap_everywhere("variables_initializer", function, variables_initializer, variables)


def _wrap_everywhere(name: str, function: Any, wrapper: Wrapper, spared: Any = None) -> None:
    """Each of TensorFlow's modules that offers a function has its own reference to it."""
    for path, module in list(sys.modules.items()):
        is_offered = path.startswith("tensorflow") and module is not spared
        if is_offered and getattr(module, "__dict__", {}).get(name) is function:
            wrap(module, name, wrapper)


def name_of(optimizer: Any) -> str:
    """Of one of `tf.train`'s optimizers or of Keras's."""
    return optimizer.get_name() if hasattr(optimizer, "get_name") else optimizer._name


def default_variables() -> list[Any]:
    """What `minimize` trains by default."""
    return tf.trainable_variables() + tf.get_collection(tf.GraphKeys.TRAINABLE_RESOURCE_VARIABLES)


def arguments_of(optimizer: Any, twin: type) -> dict[str, Any]:
    """Those of `twin`'s arguments with which one of TensorFlow's own optimizers was made."""
    held = {"_learning_rate": getattr(optimizer, "_lr", None), **vars(optimizer)}
    names = inspect.signature(twin).parameters
    return {name: held[f"_{name}"] for name in names if f"_{name}" in held}


def beta_powers(adam: Any) -> tuple[Any, Any]:
    """The two variables by which an `AdamOptimizer` that has been applied corrects its bias."""
    return adam._get_beta_accumulators()


def copied(optimizer: Any, swap: Callable[[Any], Any], keep_shared: bool) -> Any:
    """A copy of an optimizer without its slots, which can be used without changing the original.

    The optimizers that it wraps are copied too, and so are helpers such as a loss scale.

    Args:
      swap: gives what the copy holds in place of each tensor, variable and function.
      keep_shared: whether it holds the variables that belong to no slot, such as Adam's powers.
    """
    emptied = ["_slots"] if keep_shared else ["_slots", "_non_slot_dict"]

    def copy(value: Any, in_optimizer: bool) -> Any:
        if _is_value(value) or isinstance(value, (types.FunctionType, functools.partial)):
            return swap(value)
        if type(value) in (list, tuple):
            return type(value)(copy(each, in_optimizer) for each in value)
        if type(value) is dict:
            return {key: copy(each, in_optimizer) for key, each in value.items()}
        is_optimizer = isinstance(value, Optimizer)
        # A helper's own objects are not followed, so that no model is copied through it.
        if not (in_optimizer and (is_optimizer or _is_helper(value))):
            return value
        twin = object.__new__(type(value))
        for name, each in vars(value).items():
            vars(twin)[name] = {} if name in emptied else copy(each, is_optimizer)
        return twin

    return copy(optimizer, True)


def _is_helper(value: Any) -> bool:
    """Whether it is a plain object in which an optimizer may keep something."""
    if type(value).__new__ is not object.__new__ or hasattr(value, "__del__"):
        return False
    held = {} if isinstance(value, (tf.Graph, tf.Operation)) else getattr(value, "__dict__", {})
    return any(_is_value(each) or type(each) in (list, dict) for each in held.values())


def _is_value(value: Any) -> bool:
    return isinstance(value, (tf.Tensor, Variable))


def create_slots(optimizer: Any, variable: Any) -> None:
    optimizer._create_slots([variable])


def set_slots(optimizer: Any, variable: Any, slots: Mapping[str, Any]) -> None:
    key = optimizer_module._var_key(variable)
    optimizer._slots = {name: {key: slot} for name, slot in slots.items()}


def update_all_rows(optimizer: Any, variable: Any, gradient: tf.Tensor) -> Any:
    """The optimizer's update of a resource variable, as if a lookup had read each row once."""
    optimizer._prepare()
    name = _defined(optimizer, _SPARSE_UPDATES) or _defined(optimizer, _DENSE_UPDATES)
    if name is None:
        raise NotImplementedError("it has neither _resource_apply_sparse nor _resource_apply_dense")
    rows = tf.range(tf.shape(gradient)[0])
    arguments = [gradient, variable]
    if name.startswith("_resource_apply_sparse"):
        arguments.append(rows)
    elif name.startswith("_apply_sparse"):
        arguments[0] = tf.IndexedSlices(gradient, rows, tf.shape(gradient))
    return optimizer._finish([getattr(optimizer, name)(*arguments)], "update")


def _defined(optimizer: Any, names: tuple[str, ...]) -> str | None:
    """Of these methods, the one that the most derived class defines."""
    classes = type(optimizer).__mro__
    candidates = [name + ending for name in names for ending in ("_duplicate_indices", "")]
    own = classes[: classes.index(Optimizer)]
    return next((name for cls in own for name in candidates if name in vars(cls)), None)


def replace_initial_value(variable: Any, value: tf.Tensor) -> None:
    """Makes a variable's initializer, which no session may have run yet, assign `value`."""
    variable.initializer._update_input(1, value)
    variable._initial_value = value  # For `initialized_value()`, as a moving average takes it.
