"""Makes the tables of an imported meta graph fail at their use, since nothing can load them.

Their init ops would give a session new tables, whose initial values would pass for trained rows.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.compat import savers
from mxrec.embedding.table.registry import EMBEDDING_TABLE_COLLECTION, refuse_imported
from mxrec.runtime import ancestry, op_types, scopes


def install() -> None:
    savers.wrap_meta_graph_import(_import)


def _import(stock: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    graph = kwargs.get("graph") or tf.get_default_graph()
    earlier = len(graph.get_collection(EMBEDDING_TABLE_COLLECTION))
    first_op = len(graph.get_operations())
    result = stock(*args, **kwargs)
    names = graph.get_collection(EMBEDDING_TABLE_COLLECTION)[earlier:]
    if names:
        ops = graph.get_operations()[first_op:]
        with graph.as_default():
            _drop_initializers(ops)
            _refuse_use(ops, str(refuse_imported(names)))
    return result


def _drop_initializers(ops: Sequence[tf.Operation]) -> None:
    """The program and its Scaffold must still be able to initialize their other tables."""
    listed = tf.get_collection_ref(tf.GraphKeys.TABLE_INITIALIZERS)
    dropped = {
        op
        for op in set(ops).intersection(each for each in listed if isinstance(each, tf.Operation))
        if any(op_types.is_ours(each.type) for each in ancestry.needed_ops([op]))
    }
    listed[:] = [
        each for each in listed if not (isinstance(each, tf.Operation) and each in dropped)
    ]
    for op in ops:
        if dropped.intersection(op.control_inputs):
            compat.set_control_inputs(op, [o for o in op.control_inputs if o not in dropped])


def _refuse_use(ops: Sequence[tf.Operation], message: str) -> None:
    """Each use of a table starts by reading the variable that owns its shard."""
    with tf.control_dependencies(None), scopes.host():
        refusal = tf.raw_ops.Assert(condition=False, data=[message], name="mxrec_imported")
    for op in ops:
        if op.type == "ReadVariableOp" and op_types.OWNER_VARIABLE in op.inputs[0].name:
            compat.add_control_input(op, refusal)
