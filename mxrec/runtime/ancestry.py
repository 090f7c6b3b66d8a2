"""Finds the ops that some tensors are computed from, and those that are computed from them."""

from __future__ import annotations

from typing import Callable, Collection, Iterable, Iterator

import tensorflow.compat.v1 as tf


def ancestors(tensors: Iterable[tf.Tensor]) -> Iterator[tf.Operation]:
    """Each such op once, the tensors' own included. Control inputs do not count."""
    return _walk([tensor.op for tensor in tensors], lambda op: [each.op for each in op.inputs])


def needed_ops(ops: Iterable[tf.Operation], fed: Collection[str] = ()) -> Iterator[tf.Operation]:
    """These ops and all that a run of them needs, given the tensors whose names are in `fed`."""
    return _walk(ops, lambda op: [t.op for t in op.inputs if t.name not in fed] + op.control_inputs)


def descendants(tensors: Iterable[tf.Tensor]) -> Iterator[tf.Operation]:
    """Each op that is computed from the tensors, once. Control inputs do not count."""

    def consumers(outputs: Iterable[tf.Tensor]) -> list[tf.Operation]:
        return [op for tensor in outputs for op in tensor.consumers()]

    return _walk(consumers(tensors), lambda op: consumers(op.outputs))


def _walk(
    first: Iterable[tf.Operation], neighbours: Callable[[tf.Operation], list[tf.Operation]]
) -> Iterator[tf.Operation]:
    seen: set[tf.Operation] = set()
    ahead = list(first)
    while ahead:
        op = ahead.pop()
        if op not in seen:
            seen.add(op)
            yield op
            ahead += neighbours(op)
