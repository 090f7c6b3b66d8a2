"""The private names by which a table finds its parameter servers and joins a `Scaffold`."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import tensorflow.compat.v1 as tf
from tensorflow.python.ops import resources

from mxrec.compat.wrapping import wrap

# A meta graph leaves out a collection whose key is no string. It could not store TensorFlow's own.
_RESOURCES = ("mxrec", "shared resources")
# A dataset's function is traced in a graph that is named after its stage.
_OF_A_DATASET = ("Dataset_", "tf_data_")


class Label(NamedTuple):
    name: str


class SharedResource(NamedTuple):
    """What a default `Scaffold` has the chief create, and has the workers wait for."""

    handle: Label  # Messages call it by this name.
    create: tf.Operation
    is_initialized: tf.Tensor


def register_shared_resource(resource: SharedResource) -> None:
    wrap(resources, "shared_resources", _with_ours)
    tf.add_to_collection(_RESOURCES, resource)


def _with_ours(stock: Callable[[], list[Any]], *_: Any) -> list[Any]:
    return stock() + tf.get_collection(_RESOURCES)


def _device_scopes() -> list[Any]:
    """The arguments of the enclosing `tf.device` scopes that are in force, innermost first."""
    stack = tf.get_default_graph()._device_function_stack.peek_objs()
    scopes = [each._device_name_or_function for each in stack]
    return scopes[: next((i for i, each in enumerate(scopes) if each is None), len(scopes))]


def may_name_a_job() -> bool:
    """Whether the enclosing `tf.device` scopes could put an op into another process."""
    return any(not isinstance(each, str) or "job" in each for each in _device_scopes())


def graph_around_confined_function() -> Any:
    """While a function is traced that will run whole on its caller's task, the caller's graph.

    A dataset's functions run so, and on TensorFlow 1 all do. Otherwise it is None.
    """
    graph, found = tf.get_default_graph(), None
    while graph.building_function and hasattr(graph, "outer_graph"):
        if tf.__version__.startswith("1.") or graph.name.startswith(_OF_A_DATASET):
            found = graph.outer_graph
        graph = graph.outer_graph
    return found


def server_tasks(job: str) -> int:
    """The tasks of that job over which an enclosing `replica_device_setter` spreads variables."""
    for scope in _device_scopes():
        setter: Any = getattr(scope, "__self__", None)
        if hasattr(setter, "_ps_tasks") and tf.DeviceSpec.from_string(setter._ps_device).job == job:
            return int(setter._ps_tasks)
    return 0
