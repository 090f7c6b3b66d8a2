"""Where mxrec steps into a Keras model's training: its steps, its tapes and its logs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from typing import Any, Callable, ContextManager, Iterator

import tensorflow as tf

from mxrec.compat.keras.versions import IS_KERAS_3, keras, unconverted
from mxrec.compat.wrapping import Wrapper, wrap

# Gives the scope of one call. It gets the method's name, the model, the call's `training` argument
# or None, and whether the method is a `tf.function`.
Around = Callable[[str, Any, Any, bool], ContextManager[Any]]

_STEPS = ("train_step", "test_step", "compute_loss")
_IS_WRAPPED = "_mxrec_is_wrapped"
_thread = threading.local()


def wrap_steps(around: Around, kind: Any = keras.Model) -> None:
    """Wraps the steps and `compute_loss` of a class of models, and of its present subclasses.

    A program overrides these methods, so each class that defines one is wrapped by itself.
    """
    for base in kind.__mro__:
        for name in _STEPS:
            method = vars(base).get(name)
            if callable(method) and not hasattr(method, _IS_WRAPPED):
                _wrap_step(base, name, method, unconverted(around))
    for subclass in kind.__subclasses__():
        wrap_steps(around, subclass)


def _wrap_step(owner: type, name: str, method: Any, around: Around) -> None:
    parameters = list(inspect.signature(method).parameters)[1:]
    place = parameters.index("training") if "training" in parameters else None
    is_function = hasattr(method, "get_concrete_function")

    @unconverted
    def scope(model: Any, arguments: Any, keywords: Any) -> ContextManager[Any]:
        is_placed = place is not None and place < len(arguments)
        training = arguments[place] if is_placed else keywords.get("training")
        return around(name, model, training, is_function)

    # AutoGraph goes on into the program's method only through a plain function.
    @functools.wraps(method)
    def plain(model: Any, *arguments: Any, **keywords: Any) -> Any:
        with scope(model, arguments, keywords):
            return method(model, *arguments, **keywords)

    def wrapper(wrapped: Any, model: Any, arguments: Any, keywords: Any) -> Any:
        with scope(model, arguments, keywords):
            return wrapped(*arguments, **keywords)

    if inspect.isfunction(method):
        setattr(owner, name, plain)
    else:
        wrap(owner, name, wrapper)
    setattr(vars(owner)[name], _IS_WRAPPED, True)


def wrap_compile(wrapper: Wrapper) -> None:
    wrap(keras.Model, "compile", wrapper)


def wrap_calls(wrapper: Wrapper) -> None:
    # A wrap would keep today's inherited method, but Keras 2 swaps the base class for a graph's.
    if "__call__" not in vars(keras.Model) and not IS_KERAS_3:

        @functools.wraps(keras.Model.__call__)
        def inherited(model: Any, *arguments: Any, **keywords: Any) -> Any:
            return super(keras.Model, model).__call__(*arguments, **keywords)

        keras.Model.__call__ = unconverted(inherited)
    wrap(keras.Model, "__call__", wrapper)


def wrap_loops(wrapper: Wrapper) -> None:
    wrap(keras.Model, "fit", wrapper)
    wrap(keras.Model, "evaluate", wrapper)


def wrap_callbacks(hook: str, wrapper: Wrapper) -> None:
    """Wraps the method that calls one hook of all the callbacks of a loop."""
    wrap(keras.callbacks.CallbackList, hook, wrapper)


def wrap_tapes(enter: Wrapper, leave: Wrapper) -> None:
    wrap(tf.GradientTape, "__enter__", enter)
    wrap(tf.GradientTape, "__exit__", leave)


def wrap_gradients() -> None:
    """Makes `asked_sources` work."""
    wrap(tf.GradientTape, "gradient", _note_sources)


def asked_sources() -> Any:
    """The `sources` of this thread's running call of `GradientTape.gradient`, or None."""
    return getattr(_thread, "sources", None)


def _note_sources(gradient: Any, _: Any, arguments: Any, keywords: Any) -> Any:
    before = asked_sources()
    _thread.sources = arguments[1] if len(arguments) > 1 else keywords.get("sources")
    try:
        return gradient(*arguments, **keywords)
    finally:
        _thread.sources = before


def function_depth() -> int:
    """How many `tf.function`s are being traced around the caller. Loops and branches are none."""
    graph, depth = tf.compat.v1.get_default_graph(), 0
    while graph.building_function and not tf.executing_eagerly():
        depth += not graph.is_control_flow_graph
        graph = graph.outer_graph
    return depth


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    """A scope in which variables and optimizers act as without a `tf.distribute.Strategy`."""
    if not tf.distribute.has_strategy():
        yield
        return
    modes: Any = inspect.getmodule(tf.distribute.get_strategy)
    graph = tf.compat.v1.get_default_graph()
    creators, graph._variable_creator_stack = graph._variable_creator_stack, []
    modes._push_per_thread_mode(modes._get_default_replica_mode())
    try:
        yield
    finally:
        modes._pop_per_thread_mode()
        graph._variable_creator_stack = creators


def stored_variable(weight: Any) -> tf.Variable | None:
    """The `tf.Variable` behind a weight, if it has one. Mixed precision does not cast that."""
    inner = getattr(weight, "_value" if IS_KERAS_3 else "_variable", weight)
    return inner if isinstance(inner, tf.Variable) else None


def add_regularizer(layer: Any, weight: Any, loss: Callable[[], tf.Tensor]) -> None:
    """Has `loss()` among a layer's losses, where Keras would have the penalty on that weight."""
    if IS_KERAS_3:
        weight._regularizer = lambda _: loss()
    else:
        layer.add_loss(loss)
