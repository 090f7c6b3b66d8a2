"""The private names of `tf.train.Saver` and of warm starts, and the wraps of their methods."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Callable, Iterator, Mapping

import tensorflow as top_level
import tensorflow.compat.v1 as tf
from tensorflow.python.client import session
from tensorflow.python.framework import meta_graph
from tensorflow.python.training import checkpoint_utils, warm_starting_util

from mxrec.compat.wrapping import Wrapper, wrap

_thread = threading.local()


def all_saveables() -> list[Any]:
    """What a `tf.train.Saver` takes by default."""
    return tf.global_variables() + tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS)


def saved_variables(saver: tf.train.Saver) -> Any:
    """The list or dict of a built saver, or None if it was made from a `saver_def`."""
    return saver._var_list


def set_saved_variables(saver: tf.train.Saver, var_list: Any) -> None:
    """Gives a saver that is not built yet its `var_list`."""
    saver._var_list = var_list


def default_place(variable: Any) -> tuple[str, list[int] | None, list[int] | None]:
    """A saver's default name for a variable. For a partition, also the whole shape and start."""
    part = variable._get_save_slice_info()
    if part is None:
        return variable.op.name, None, None
    return part.full_name, list(map(int, part.full_shape)), list(map(int, part.var_offset))


def is_session(value: Any) -> bool:
    return isinstance(value, session.SessionInterface)


class IdleSession(session.SessionInterface):
    """Lets `tf.train.Saver.save` name a checkpoint and list it, and write no variable."""

    def __init__(self, graph: tf.Graph) -> None:
        self._graph = graph

    @property
    def graph(self) -> tf.Graph:
        return self._graph

    def run(self, fetches: Any, feed_dict: Mapping[str, str]) -> str:
        (prefix,) = feed_dict.values()
        return prefix


@contextlib.contextmanager
def variables_only() -> Iterator[None]:
    """A scope in which this thread's savers and warm starts leave tables alone."""
    outer = getattr(_thread, "variables_only", False)
    _thread.variables_only = True
    try:
        yield
    finally:
        _thread.variables_only = outer


@functools.lru_cache(maxsize=None)  # `wrap` knows a wrapper by its identity.
def _skippable(handler: Callable[..., Any], is_method: bool) -> Wrapper:
    """Calls `handler(stock, [instance,] *arguments)`, except inside `variables_only`."""

    def wrapper(stock: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        if getattr(_thread, "variables_only", False):
            return stock(*args, **kwargs)
        return handler(stock, *[instance] * is_method, *args, **kwargs)

    return wrapper


def wrap_savers(**handlers: Callable[..., Any]) -> None:
    """Sends the methods of `tf.train.Saver` that the keywords name through their handlers."""
    for name, handler in handlers.items():
        wrap(tf.train.Saver, name, _skippable(handler, True))


def wrap_saved_model_builder(handler: Callable[..., Any]) -> None:
    """`simple_save` and an Estimator's export use this builder too."""
    wrap(tf.saved_model.Builder, "add_meta_graph_and_variables", _skippable(handler, True))


def wrap_warm_starts(warm_start: Callable[..., Any], assign: Callable[..., Any]) -> None:
    """`assign` handles `tf.train.init_from_checkpoint`, under whatever name it was imported."""
    wrap(checkpoint_utils, "_init_from_checkpoint", _skippable(assign, False))
    # Each of these modules has its own reference to the function.
    for module in (warm_starting_util, tf.train, top_level.train, top_level.compat.v1.train):
        if hasattr(module, "warm_start"):
            wrap(module, "warm_start", _skippable(warm_start, False))


def wrap_meta_graph_import(wrapper: Wrapper) -> None:
    """`tf.train.import_meta_graph` calls this function, under whatever name it was imported."""
    wrap(meta_graph, "import_scoped_meta_graph_with_return_elements", wrapper)


def wrap_session_run(wrapper: Wrapper) -> None:
    wrap(session.BaseSession, "run", wrapper)
