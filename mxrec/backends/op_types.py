"""Tells mxrec's ops from TensorFlow's own, for code that examines a graph."""

from __future__ import annotations


def is_ours(op_type: str) -> bool:
    return op_type.startswith("Mxrec")


def is_host_exchange(op_type: str) -> bool:
    """Whether it is the op that waits for other ranks on one of TensorFlow's threads."""
    return op_type == "MxrecExchange"


def talks_to_ranks(op_type: str) -> bool:
    return is_host_exchange(op_type) or op_type.startswith("Hcom")
