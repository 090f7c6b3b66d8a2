"""Makes a graph read its variables' values from one tensor each, wherever it reads them.

A variable reaches the ops that read it as a handle or a reference, through branches, loops and
functions. A second edge with its value is laid beside each of those, and the reads are moved over
to it. Any op that writes the variable stays as it is.
"""

from __future__ import annotations

import collections
import re
from typing import Any, Iterable, Mapping, NamedTuple

import tensorflow.compat.v1 as tf

from mxrec.serving import graphs

# What each op becomes, with the new name of its attribute `dtype`.
_READS = {
    "ReadVariableOp": ("Identity", "T"),
    "ResourceGather": ("Gather", "Tparams"),
    "ResourceGatherNd": ("GatherNd", "Tparams"),
}
_WRITES = re.compile(
    r"(?!ScatterNd\Z)(Resource)?(Sparse)?(Assign|StridedSliceAssign|Scatter|Apply|CountUpTo).*"
)
_NEITHER = ("VariableShape", "VarIsInitializedOp", "IsVariableInitialized", "DisableCopyOnRead")
# The ops that pass a handle on, with their outputs. For a reference, their names begin with "Ref".
_PASSING = {"Identity": ["output"], "Enter": ["output"], "Switch": ["output_false", "output_true"]}
# The ops that call functions, with how many of their inputs are no arguments.
_CALLS = {"PartitionedCall": 0, "While": 0, "If": 1, "Case": 1}


class Edge(NamedTuple):
    """What goes beside a handle or a reference.

    Attributes:
      variable: any name for the variable.
      value: the tensor that has its value here.
      is_certain: whether every request gets here.
    """

    variable: str
    dtype: tf.DType
    shape: tf.TensorShape
    is_resource: bool
    value: str = ""
    is_certain: bool = True


class Body:
    """The nodes of a `GraphDef` or a `FunctionDef` that are to be changed; by default, all."""

    def __init__(self, owner: Any, nodes: Iterable[tf.NodeDef] | None = None) -> None:
        self.owner, self.is_function = owner, not isinstance(owner, tf.GraphDef)
        self._all = owner.node_def if self.is_function else owner.node
        self.nodes = list(self._all if nodes is None else nodes)

    def copy(self) -> Body:
        if self.is_function:
            return Body(_copy(self.owner))
        return Body(tf.GraphDef(node=self.nodes))

    def add(self, name: str, op: str, inputs: Iterable[str] = (), **attrs: Any) -> tf.NodeDef:
        return self._all.add(name=name, op=op, input=inputs, attr=attrs)

    def output(self, node: tf.NodeDef, name: str, index: int = 0, position: int = 0) -> str:
        """Entry `index` of the output `name`, which begins at `position` among all outputs."""
        if self.is_function:
            return f"{node.name}:{name}:{index}"
        return f"{node.name}:{position + index}"

    def consumers(self) -> dict[str, list[tuple[tf.NodeDef, int]]]:
        found = collections.defaultdict(list)
        for node in self.nodes:
            for place, name in enumerate(node.input):
                found[name if self.is_function else graphs.tensor_name(name)].append((node, place))
        return found

    def rename(self, names: Mapping[str, str]) -> None:
        """In a function, a tensor's name changes with its op."""
        for node in self._all:
            node.input[:] = [names.get(name, name) for name in node.input]
        for key, name in list(self.owner.ret.items()):
            self.owner.ret[key] = names.get(name, name)


def _copy(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def of_type(dtype: tf.DType) -> tf.AttrValue:
    return tf.AttrValue(type=dtype.as_datatype_enum)


class Rewiring:
    """Changes bodies, and adds changed copies of the functions that they call to the library.

    Attributes:
      read: the variables whose reads it has moved.
      written: those that every request writes.
      stuck: those that go into an op that it does not know, with that op's type.
    """

    def __init__(self, library: Any) -> None:
        self._library = library
        self._functions = {function.signature.name: function for function in library.function}
        self.read: set[str] = set()
        self.written: set[str] = set()
        self.stuck: dict[str, str] = {}

    def apply(self, body: Body, edges: Mapping[str, Edge]) -> None:
        """`edges` has the tensors of the body that are a variable's handle or reference."""
        consumers, pending, renamed = body.consumers(), list(edges.items()), {}
        calls: dict[str, tuple[tf.NodeDef, dict[int, Edge]]] = {}
        while pending:
            tensor, edge = pending.pop()
            for node, place in consumers.get(tensor, ()):
                kind = re.sub("^State(ful|less)" if edge.is_resource else "^Ref", "", node.op)
                if node.op in _NEITHER:
                    continue
                if _WRITES.fullmatch(node.op) and (not place or "Apply" in node.op):
                    self.written.update([edge.variable] * edge.is_certain)
                elif kind in _PASSING and (edge.is_resource or kind != node.op):
                    pending += _pass_on(body, node, kind, edge)
                elif not edge.is_resource:
                    node.input[place] = edge.value
                    self.read.add(edge.variable)
                elif kind in _CALLS:
                    calls.setdefault(node.name, (node, {}))[1][place - _CALLS[kind]] = edge
                    if kind == "While":  # A loop gives back the handles that it is given.
                        pending.append((body.output(node, "output", place), edge))
                elif kind in _READS and not (
                    "batch_dims" in node.attr and node.attr["batch_dims"].i
                ):
                    renamed[body.output(node, "value")] = body.output(node, "output")
                    _read_value(node, edge)
                    self.read.add(edge.variable)
                else:
                    self.stuck[edge.variable] = node.op
        for node, arguments in calls.values():
            self._call(body, node, arguments, consumers)
        if body.is_function:
            body.rename(renamed)

    def _call(self, body: Body, node: Any, arguments: dict[int, Edge], consumers: Any) -> None:
        """Adds an argument with the value of each one that is a handle."""
        edges, is_loop = list(arguments.values()), node.op.endswith("While")
        controls = [name for name in node.input if name.startswith("^")]
        given = node.input[: len(node.input) - len(controls)]
        node.input[:] = [*given, *(edge.value for edge in edges), *controls]
        node.attr["T" if is_loop else "Tin"].list.type.extend(
            edge.dtype.as_datatype_enum for edge in edges
        )
        if is_loop:
            for key in ("output_shapes", "_output_shapes"):
                _extend_shapes(node, key, edges)
            _forget_types(node)
        else:
            for place, dtype in enumerate(node.attr["Tout"].list.type):
                if dtype == tf.resource and body.output(node, "output", place) in consumers:
                    self.stuck.update((edge.variable, node.op) for edge in edges)
        if node.op.endswith(("If", "Case")):
            arguments = {at: edge._replace(is_certain=False) for at, edge in arguments.items()}
        for key, value in sorted(node.attr.items()):
            for called in [value.func] if value.HasField("func") else value.list.func:
                called.name = self._function(called.name, arguments, returns=key == "body")

    def _function(self, name: str, arguments: dict[int, Edge], returns: bool) -> str:
        function = self._library.function.add()
        function.CopyFrom(self._functions[name])
        signature, edges = function.signature, {}
        signature.name = f"{name}_{len(self._library.function)}"
        for place, edge in arguments.items():
            value, dtype = f"mxrec_weight_{place}", edge.dtype.as_datatype_enum
            edges[signature.input_arg[place].name] = edge._replace(value=value)
            signature.input_arg.add(name=value, type=dtype)
            if returns:
                signature.output_arg.add(name=f"{value}_again", type=dtype)
                function.ret[f"{value}_again"] = value
        _extend_shapes(function, "_input_shapes", arguments.values())
        self.apply(Body(function), edges)
        return str(signature.name)


def _pass_on(body: Body, node: tf.NodeDef, kind: str, edge: Edge) -> list[tuple[str, Edge]]:
    attrs = {key: value for key, value in node.attr.items() if not key.startswith("_")}
    attrs["T"] = of_type(edge.dtype)
    twin = body.add(f"{node.name}/mxrec_weight", kind, [edge.value, *node.input[1:]], **attrs)
    edge = edge._replace(is_certain=edge.is_certain and kind != "Switch")
    return [
        (body.output(node, name, 0, at), edge._replace(value=body.output(twin, name, 0, at)))
        for at, name in enumerate(_PASSING[kind])
    ]


def _read_value(node: tf.NodeDef, edge: Edge) -> None:
    node.op, key = _READS[node.op]
    node.input[0] = edge.value
    for name in [name for name in node.attr if name not in ("Tindices", "_output_shapes")]:
        del node.attr[name]
    node.attr[key].CopyFrom(of_type(edge.dtype))
    _forget_types(node)


def _extend_shapes(owner: Any, key: str, edges: Iterable[Edge]) -> None:
    if key in owner.attr and owner.attr[key].list.shape:
        owner.attr[key].list.shape.extend(edge.shape.as_proto() for edge in edges)


def _forget_types(node: tf.NodeDef) -> None:
    """Newer TensorFlows note the outputs' types here, and infer them again if they are absent."""
    if "experimental_type" in node.DESCRIPTOR.fields_by_name:
        node.ClearField("experimental_type")
