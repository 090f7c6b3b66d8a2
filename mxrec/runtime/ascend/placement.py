"""Finds what in a graph would not run where it should under Ascend's adapter.

The adapter gives the NPU every op that is on its list and has no host mark. It reports nothing when
that goes wrong: one host op on a variable's handle makes a second, drifting copy of the variable.
"""

from __future__ import annotations

import enum
import json
import os
from pathlib import Path
from typing import AbstractSet, Iterator, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from mxrec.compat.rewrites import rewritten
from mxrec.runtime.op_types import OWNER_VARIABLE, ROW_VARIABLES, is_ours
from mxrec.runtime.scopes import PRECISION_MARK, is_on_host

# All that the back end may ask of an NPU. Where CANN is installed, its own list is used instead.
_EXPECTED = """
    VarHandleOp VarIsInitializedOp ReadVariableOp AssignVariableOp ResourceGather
    ResourceScatterUpdate GatherV2 UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin
    UnsortedSegmentProd Select SelectV2 Fill Pad ConcatV2 SplitV Slice StridedSlice StridedSliceGrad
    Reshape ExpandDims Tile Pack Unpack Shape Size BroadcastGradientArgs Identity StopGradient
    ZerosLike Cast Add AddV2 AddN Sub Mul RealDiv DivNoNan Neg Square Sqrt SqrtGrad Pow
    Maximum Minimum Sum Mean Equal NotEqual Greater GreaterEqual LogicalAnd LogicalOr IsFinite
    Reciprocal Switch Merge Cumsum OnesLike AssignAddVariableOp HcomAllReduce HcomAllToAllV
"""
EXPECTED_OPS = frozenset(_EXPECTED.split())

_LISTS = ("built-in/framework/tensorflow", "framework/built-in/tensorflow")


class Kind(enum.Enum):
    UNSUPPORTED = "device op outside the supported list"
    UNMARKED = "host op without the host mark"
    HANDLE_ON_HOST = "row variable's handle in a host op"
    HANDLE_PASSED_ON = "row variable's handle in control flow"
    DYNAMIC_SHAPE = "dynamic shape on the device"
    LOWERED = "device op without the mark that keeps it in float32"
    LARGE_CONSTANT = "constant of a row variable's shape"


class Breach(NamedTuple):
    kind: Kind
    op: tf.Operation

    def __str__(self) -> str:
        return f"{self.kind.value}: {self.op.type} {self.op.name}"


def installed_list() -> Path | None:
    """CANN's file of supported ops, where the adapter looks for it."""
    root = Path(os.environ.get("ASCEND_OPP_PATH") or "/usr/local/Ascend/opp")
    paths = (root / folder / "npu_supported_ops.json" for folder in _LISTS)
    return next((path for path in paths if path.is_file()), None)


def supported_ops() -> AbstractSet[str]:
    path = installed_list()
    if path is None:
        return EXPECTED_OPS
    try:
        listed = json.loads(path.read_text(encoding="utf-8"))
        # In mixed mode, the adapter leaves "gray" ops on the host.
        return {name for name, entry in listed.items() if not entry.get("isGray")}
    except (OSError, ValueError, AttributeError) as error:
        raise ValueError(f'"{path}" must be a JSON object with an object per op: {error}') from None


def find_breaches(graph: tf.Graph) -> list[Breach]:
    """Judges every op of a graph, the model's too."""
    judge = _Judge(graph)
    return [Breach(kind, op) for op in graph.get_operations() for kind in judge.kinds(op)]


def find_breaches_in_run(wanted: Sequence[tf.Operation], config: tf.ConfigProto) -> list[Breach]:
    """Judges one run as the adapter gets it, which is after TensorFlow's rewrites.

    All of its ops on floats, the model's too, must have been built in `scopes.full_precision`.
    """
    ops, ahead = set(wanted), list(wanted)
    while ahead:
        op = ahead.pop()
        earlier = {*(tensor.op for tensor in op.inputs), *op.control_inputs} - ops
        ops |= earlier
        ahead += earlier
    graph = rewritten(sorted(ops, key=lambda op: op.name), wanted, config)
    rows = {handle.op.name for handle in wanted[0].graph.get_collection(ROW_VARIABLES)}
    shapes = []
    for op in graph.get_operations():
        if op.name in rows:
            graph.add_to_collection(ROW_VARIABLES, op.outputs[0])
            shapes.append(tf.TensorShape(op.get_attr("shape")))
    breaches = find_breaches(graph)
    for op in graph.get_operations():
        if op.type == "Const" and op.outputs[0].shape in shapes:
            breaches.append(Breach(Kind.LARGE_CONSTANT, op))
        elif _may_be_lowered(op):
            breaches.append(Breach(Kind.LOWERED, op))
    return breaches


def _may_be_lowered(op: tf.Operation) -> bool:
    if is_on_host(op) or op.type in ("Const", "Placeholder") or "Iterator" in op.type:
        return False
    floats = any(tensor.dtype == tf.float32 for tensor in [*op.inputs, *op.outputs])
    return floats and PRECISION_MARK not in op.node_def.attr


def constants_of(graph: tf.Graph) -> set[tf.Operation]:
    """TensorFlow folds arithmetic on static shapes away before the adapter sees the graph."""
    constants: set[tf.Operation] = set()
    for op in graph.get_operations():
        if op.type in ("Shape", "Size", "Rank"):
            is_constant = op.inputs[0].shape.is_fully_defined()
        else:
            is_constant = op.type == "Const" or (
                {tensor.op in constants for tensor in op.inputs} == {True}
                and not (op.op_def.is_stateful or is_ours(op.type))
                and all(tensor.dtype in (tf.int32, tf.int64, tf.bool) for tensor in op.outputs)
            )
        if is_constant:
            constants.add(op)
    return constants


class _Judge:
    def __init__(self, graph: tf.Graph) -> None:
        self._supported = supported_ops()
        self._rows = {handle.op for handle in graph.get_collection(ROW_VARIABLES)}
        self._constants = constants_of(graph)

    def kinds(self, op: tf.Operation) -> Iterator[Kind]:
        if op.type in ("Placeholder", "NoOp") or op in self._constants:
            return
        if "Dataset" in op.type or "Iterator" in op.type:  # The adapter knows them as the host's.
            return
        tensors = [*op.inputs, *op.outputs]
        values = [tensor for tensor in tensors if tensor.dtype != tf.resource]
        variables = [tensor.op for tensor in tensors if tensor.dtype == tf.resource]
        runnable = op.type in self._supported and not any(
            tensor.dtype.base_dtype in (tf.float64, tf.variant) for tensor in values
        )
        if self._rows.intersection(variables):
            if op not in self._rows and _passes_handle_on(op):
                yield Kind.HANDLE_PASSED_ON
                return
            if is_on_host(op) or not runnable:
                yield Kind.HANDLE_ON_HOST
        if is_on_host(op):
            return
        if is_ours(op.type) or any(OWNER_VARIABLE in variable.name for variable in variables):
            yield Kind.UNMARKED
        elif not runnable:
            yield Kind.UNSUPPORTED
        elif not all(map(self._is_static, values)):
            yield Kind.DYNAMIC_SHAPE

    def _is_static(self, tensor: tf.Tensor) -> bool:
        op = tensor.op
        if op in self._constants or tensor.shape.is_fully_defined():
            return True
        # Older releases infer no shape for a sum over axes that are yet to be folded.
        return (
            op.type == "Sum"
            and op.inputs[1].op in self._constants
            and self._is_static(op.inputs[0])
        )


def _passes_handle_on(op: tf.Operation) -> bool:
    """True of `Switch`, `Enter` and `Identity`, and of ops that call a branch, loop or function."""
    calls = any(value.HasField("func") for value in op.node_def.attr.values())
    return calls or any(tensor.dtype == tf.resource for tensor in op.outputs)
