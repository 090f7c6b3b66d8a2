"""The export of a session's graph.

A scaffold graph gets placeholders for the inputs, new variables, and a frozen read for each lookup.
The nodes that the outputs need are then copied in beside it, and rewired to it. The session's own
graph is only read, so it may be finalized.
"""

from __future__ import annotations

import itertools
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec.config import checks
from mxrec.embedding.lookup.reader import Read, Search, reads_in
from mxrec.embedding.table.shards import check_session
from mxrec.embedding.table.table import InnerTable
from mxrec.runtime.ascend.session_options import host_config
from mxrec.serving import dense, graphs
from mxrec.serving.frozen import FrozenTable, fed_variable, fill, release_fed_arrays
from mxrec.serving.layouts import Options
from mxrec.serving.publishing import Rows, Servable, publish
from mxrec.serving.rewiring import Body
from mxrec.serving.signatures import dense_components, signature_def
from mxrec.serving.updatable import exported_table
from mxrec.serving.updating import signature_defs

_SCOPE = "model/"
_TENSORS = (tf.Tensor, tf.SparseTensor, tf.RaggedTensor)


def export_saved_model(
    sess: tf.Session,
    export_dir: Any,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    *,
    updatable: bool = False,
    quantize: str | None = None,
    assets_extra: Mapping[str, Any] | None = None,
) -> None:
    """Writes a SavedModel of stock TensorFlow ops, in which every lookup is read-only.

    It has the tag `serve` and the signature `serving_default`, and holds only what the outputs
    need: no optimizer state, counts or times. All ranks make the call, and rank 0 writes.

    Args:
      sess: the session that holds the tables and variables.
      export_dir: a new or empty folder.
      inputs: by name, the dense, sparse or ragged tensors that a request feeds. They need not be
        placeholders.
      outputs: by name, the tensors that it gets back.
      updatable: adds the signatures by which `LiveModel` and `mxrec push` write rows and dense
        weights. Whoever can call the model can then write to it.
      quantize: `"bfloat16"`, or `"int8"` with a scale and an offset for each row.
      assets_extra: files for the folder `assets.extra`, as a dict from each name there to its path.

    Raises:
      ValueError: an argument is wrong, or the outputs need an op that cannot be served.
      RuntimeError: the session has not initialized a table or variable that they need.
      tf.errors.ResourceExhaustedError: rank 0 lacks the memory for a copy of the rows.

    >>> with tf.Graph().as_default(), tf.Session() as sess:
    ...     table = mxrec.get_embedding_table("item", 2, 100, weights=([7], [[1.0, 2.0]]))
    ...     ids = tf.placeholder(tf.int64, [None])
    ...     outputs = {"rows": mxrec.embedding_lookup(table, ids)}
    ...     _ = sess.run(mxrec.get_init_hashtable_op())
    ...     mxrec.export_saved_model(sess, "export", {"ids": ids}, outputs, quantize="bfloat16")
    >>> model = tf.saved_model.load_v2("export")
    >>> serve = model.signatures["serving_default"]
    >>> serve(ids=tf.constant([7, 8], tf.int64))["rows"].numpy().tolist()
    [[1.0, 2.0], [0.0, 0.0]]
    """
    publish(
        export_dir,
        sess,
        lambda options: _SessionModel(sess, inputs, outputs, options),
        updatable=updatable,
        quantize=quantize,
        assets_extra=assets_extra,
    )


def _checked(what: str, tensors: Any, graph: tf.Graph) -> dict[str, tf.Tensor]:
    if not isinstance(tensors, Mapping) or not all(isinstance(k, str) and k for k in tensors):
        raise checks.refuse(what, "a dict from names to tensors", tensors)
    for key, value in tensors.items():
        if not isinstance(value, _TENSORS) or any(
            getattr(component, "graph", None) is not graph
            for component in tf.nest.flatten(value, expand_composites=True)
        ):
            raise checks.refuse(f'{what}["{key}"]', "a tensor of the session's graph", value)
    return dense_components(tensors.items())


def _arguments(read: Read | Search) -> dict[str, tf.Tensor]:
    return {key: value for key, value in read._asdict().items() if isinstance(value, tf.Tensor)}


class _SessionModel(Servable):
    def __init__(self, sess: Any, inputs: Any, outputs: Any, options: Options) -> None:
        if not hasattr(sess, "run") or not isinstance(getattr(sess, "graph", None), tf.Graph):
            wanted = "a session (for a Keras model, use mxrec.keras.export_saved_model)"
            raise checks.refuse("sess", wanted, sess)
        graph = sess.graph
        self._sess, self._options = sess, options
        self._inputs = _checked("inputs", inputs, graph)
        self._outputs = _checked("outputs", outputs, graph)
        if not outputs:
            raise checks.refuse("outputs", "a dict of at least one tensor", outputs)
        self._source = graph.as_graph_def()

        fed = {component.name for component in self._inputs.values()}
        reads = {
            tuple(each.name for each in tf.nest.flatten(result)): read
            for read, result in reads_in(graph)
        }
        keys = (tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.LOCAL_VARIABLES)
        listed = [variable for key in keys for variable in graph.get_collection(key)]
        variables = {variable.name: variable for variable in listed if variable.name not in fed}
        replaced: dict[str, list[str]] = {name: [] for name in [*fed, *variables]}
        for names, read in reads.items():
            needed = [tensor.name for tensor in _arguments(read).values()]
            replaced.update(dict.fromkeys(set(names) - fed, needed))

        wanted_names = [component.name for component in self._outputs.values()]
        nodes, _ = graphs.needed_nodes(self._source, wanted_names, replaced)
        graphs.check_servable(self._source, nodes)
        self._initializers = _initializers_of(graph, nodes)
        wanted_names += [f"^{name}" for name in self._initializers]
        self._nodes, reached = graphs.needed_nodes(self._source, wanted_names, replaced)
        graphs.check_servable(self._source, self._nodes)
        _check_complete(self._nodes)
        self._reads = {names: read for names, read in reads.items() if set(names) & (reached - fed)}
        self._variables = [variable for name, variable in variables.items() if name in reached]
        self.tables = list(dict.fromkeys(read.table for read in self._reads.values()))
        for table in self.tables:
            check_session(table, sess)
        self._dense = None
        if options.updatable:
            self._dense = dense.of_graph(graph, self._source, nodes, self._source.node, fed)

    def write(self, path: str, rows: Rows) -> None:
        with tf.Graph().as_default():
            renamed, arguments, frozen = self._build_scaffold()
            signatures = {}
            if self._dense:
                self._dense.build(fed_variable)
                signatures = signature_defs(list(frozen.values()), self._dense)
            saver = tf.train.Saver(allow_empty=True, sharded=True)
            meta_graph = saver.export_meta_graph()

        def rewired(reference: str) -> str:
            if reference.startswith("^"):
                return f"^{_SCOPE}{reference[1:]}"
            return renamed.get(graphs.tensor_name(reference), _SCOPE + reference)

        scaffold, of_dense = meta_graph.graph_def, []
        self._copy_nodes(scaffold, arguments, rewired)
        if self._dense:
            model = [node for node in scaffold.node if node.name.startswith(_SCOPE)]
            self._dense.rewire(Body(scaffold, model), scaffold.library, rewired)
            of_dense = [(variable.name, value) for variable, value in self._dense.values()]
        with tf.Graph().as_default() as graph, tf.Session(config=host_config()) as sess:
            saver = tf.train.import_meta_graph(meta_graph)
            names = [renamed[variable.name] for variable in self._variables]
            of_tables = (
                (own.variables[part].name, value)
                for table, own in frozen.items()
                for part, value in own.values(*rows(table)).items()
            )
            by_name = {variable.name: variable for variable in tf.global_variables()}
            values = itertools.chain(zip(names, self._values()), of_dense, of_tables)
            fill(sess, ((by_name[name], value) for name, value in values))

            def counterpart(tensor: tf.Tensor) -> tf.Tensor:
                copy = graph.get_tensor_by_name(rewired(tensor.name))
                copy.set_shape(tensor.shape)
                return copy

            inputs, outputs = (
                {key: counterpart(tensor) for key, tensor in tensors.items()}
                for tensors in (self._inputs, self._outputs)
            )
            copied = {node.name for node in self._nodes}
            assets = self._sess.graph.get_collection(tf.GraphKeys.ASSET_FILEPATHS)
            starts = [graph.get_operation_by_name(_SCOPE + name) for name in self._initializers]
            builder = tf.saved_model.Builder(path)
            builder.add_meta_graph_and_variables(
                sess,
                [tf.saved_model.SERVING],
                {"serving_default": signature_def(inputs, outputs), **signatures},
                assets_collection=[counterpart(t) for t in assets if t.op.name in copied],
                main_op=tf.group(starts) if starts else None,
                strip_default_attrs=True,
                saver=saver,
            )
            builder.save()
        release_fed_arrays()

    def _values(self) -> list[np.ndarray]:
        try:
            return self._sess.run(self._variables)
        except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError) as error:
            raise RuntimeError(
                f"the outputs need a variable that the session has not initialized: {error.message}"
            ) from None

    def _build_scaffold(
        self,
    ) -> tuple[dict[str, str], dict[str, str], dict[InnerTable, FrozenTable]]:
        """Gives what replaces each tensor, what each stand-in is for, and the frozen tables."""
        renamed, arguments = {}, {}
        for tensor in self._inputs.values():
            stand_in = tf.placeholder(tensor.dtype, tensor.shape, f"inputs/{tensor.op.name}")
            renamed[tensor.name] = stand_in.name
        for variable in self._variables:
            dtype, name = variable.dtype.base_dtype, f"variables/{variable.op.name}"
            is_resource = variable.op.type == "VarHandleOp"
            renamed[variable.name] = fed_variable(dtype, variable.shape, name, is_resource).name
        frozen = {
            table: exported_table(table, self._options, fed_variable) for table in self.tables
        }
        for names, read in self._reads.items():
            with tf.name_scope("lookup"):
                stand_ins = {}
                for key, tensor in _arguments(read).items():
                    stand_ins[key] = tf.placeholder(
                        tensor.dtype, tensor.shape if isinstance(read, Search) else [None], key
                    )
                    arguments[stand_ins[key].op.name] = tensor.name
                results = tf.nest.flatten(frozen[read.table].read(read._replace(**stand_ins)))
                for name, result in zip(names, results):
                    renamed.setdefault(name, result.name)  # Unless it is an input.
        return renamed, arguments, frozen

    def _copy_nodes(
        self, scaffold: tf.GraphDef, arguments: Mapping[str, str], rewired: Callable[[str], str]
    ) -> None:
        for node in scaffold.node:
            if node.name in arguments:
                dtype = node.attr["dtype"].type
                node.ClearField("attr")
                node.op, node.attr["T"].type = "Identity", dtype
                node.input.append(rewired(arguments[node.name]))
        copied = {f"^{node.name}" for node in self._nodes}
        for node in self._nodes:
            copy = scaffold.node.add()
            copy.CopyFrom(node)
            copy.name = _SCOPE + node.name
            copy.input[:] = [rewired(i) for i in node.input if i[0] != "^" or i in copied]
            graphs.unplace(copy)
        scaffold.library.function.extend(graphs.called_functions(self._source, self._nodes))
        for function in scaffold.library.function:
            for node in function.node_def:
                graphs.unplace(node)


def _initializers_of(graph: tf.Graph, nodes: Sequence[tf.NodeDef]) -> list[str]:
    """The names of the ops that fill the stock lookup tables among these nodes."""
    listed = graph.get_collection(tf.GraphKeys.TABLE_INITIALIZERS)
    ops = [getattr(item, "op", item) for item in listed]
    filling = {op.inputs[0].op.name: op.name for op in ops if op.inputs}
    tables = [node.name for node in nodes if node.op in ("HashTable", "HashTableV2")]
    for name in tables:
        if name not in filling:
            raise ValueError(f'the lookup table "{name}" must be among tf.tables_initializer()\'s')
    return [filling[name] for name in tables]


def _check_complete(nodes: Sequence[tf.NodeDef]) -> None:
    for node in reversed(nodes):
        if node.op in ("Placeholder", "IteratorGetNext"):
            raise ValueError(f'the outputs depend on "{node.name}", so it must be among the inputs')
    for node in nodes:
        if node.op in ("VarHandleOp", "VariableV2"):
            raise ValueError(
                f'the outputs need the variable "{node.name}", which must be among the graph\'s '
                "global or local variables to be exported"
            )
