"""An Estimator's export, of stock ops.

TensorFlow's own export runs, so signatures, assets and names are as ever. Lookups read frozen
tables meanwhile, which get their rows straight from the checkpoint's files. What the signatures do
not need, and with it every op of mxrec's, is then cut out of the graph.
"""

from __future__ import annotations

import logging
import os
from typing import Any, Callable, Iterator, Mapping, Sequence

import tensorflow.compat.v1 as tf

from mxrec.checkpoint.load.matching import Matching
from mxrec.checkpoint.load.restoration import check_dimension
from mxrec.compat import savers
from mxrec.config import checks
from mxrec.embedding.lookup.reader import Read
from mxrec.embedding.table.registry import get_existing_tables, get_init_hashtable_op
from mxrec.embedding.table.shards import shard_of
from mxrec.embedding.table.table import InnerTable, inner_of
from mxrec.format.keeping import Kept
from mxrec.format.offline import reading
from mxrec.format.opening import Opened, Place
from mxrec.io import paths, trees
from mxrec.serving import dense, frozen, graphs, pruning, updatable, updating
from mxrec.serving.layouts import Options, Source
from mxrec.serving.rewiring import Body
from mxrec.session.warm_source import exported_tables

_LOG = logging.getLogger("mxrec")


class Export:
    """One graph of an Estimator's export. It needs no other rank.

    Attributes:
      mode: that of the `model_fn` which is building the graph.
    """

    def __init__(self, estimator: Any, options: Options) -> None:
        self.estimator, self.options, self._matching = estimator, options, Matching()
        self.mode = tf.estimator.ModeKeys.PREDICT
        self._signatures: dict[str, Any] = {}
        self._frozen: dict[InnerTable, frozen.FrozenTable] = {}
        self._dense: dense.DenseWeights | None = None
        self._initializers: list[str] = []

    def read(self, read: Read) -> tf.Tensor:
        """Takes the place of a lookup."""
        if self.mode != tf.estimator.ModeKeys.PREDICT:
            raise checks.refuse("the modes of an export with tables", "PREDICT alone", self.mode)
        if read.table not in self._frozen:
            with tf.init_scope(), tf.name_scope(None):
                made = updatable.exported_table(read.table, self.options, _unlisted_variable)
            self._frozen[read.table] = made
        return self._frozen[read.table].read(read)

    def saver(self, of_model: tf.train.Saver, matching: Matching, outputs: Any) -> tf.train.Saver:
        """The saver by which the stock export reads the checkpoint and writes the variables.

        `outputs` is the model's `export_outputs`.
        """
        of_model.build()
        self._matching = matching
        saved = savers.saved_variables(of_model) or savers.all_saveables()
        self.options.check_tables(len(self._frozen))
        own = [v for table in self._frozen.values() for v in table.variables.values()]
        if self.options.updatable:
            self._dense = _dense_weights(of_model, outputs)
            self._signatures = updating.signature_defs(list(self._frozen.values()), self._dense)
            own += self._dense.variables.values()
        for variable in own:
            tf.add_to_collection(tf.GraphKeys.GLOBAL_VARIABLES, variable)
        lenient: list[Any] = [inner_of(t).store.initializer for t in get_existing_tables()]
        self._initializers = [op.name for op in get_init_hashtable_op() + lenient]
        names = [table.name for table in get_existing_tables()]

        def restore(sess: tf.Session, prefix: Any) -> None:
            place = Place(os.fsdecode(prefix), "checkpoint_path")
            if paths.is_url(place.path) and not place.is_prefix:
                raise checks.refuse("checkpoint_path", "a checkpoint's prefix", place.path)
            with trees.local_prefix(place.path) as local, savers.variables_only():
                tf.train.Saver.restore(of_model, sess, local)
                is_export = bool(exported_tables(local))
            if not self._frozen:
                return
            if is_export:
                raise ValueError(
                    f"there is no checkpoint to export, only the export {place.path} to warm-start "
                    "from; call train first"
                )
            if self._matching.missing == "empty" and not place.steps():
                frozen.fill(sess, self._values(None, names))
            else:
                place.read(None, lambda opened: frozen.fill(sess, self._values(opened, names)))

        if isinstance(saved, Mapping):
            return _ExportSaver({**saved, **{v.op.name: v for v in own}}, restore)
        return _ExportSaver([*saved, *own], restore)

    def _values(self, opened: Opened | None, live: Sequence[str]) -> Iterator[tuple[Any, Any]]:
        if self._dense:
            yield from self._dense.values()
        for table, exported in self._frozen.items():
            source, count, saved_as = self._rows(table, opened, live)
            if not count:
                _LOG.warning(
                    "%sthe checkpoint has no row of it, so the export gives default_value for "
                    "every id; train it first, or export another checkpoint",
                    table.about,
                )
            for part, value in exported.values(source, count, saved_as).items():
                yield exported.variables[part], value

    def _rows(
        self, table: InnerTable, opened: Opened | None, live: Sequence[str]
    ) -> tuple[Source, int, str]:
        """A table's rows, their number, and the base name of the save that has them as its."""
        name = opened and self._matching.stored_name(
            table.spec.name, opened.folder, opened.manifest, live
        )
        if not (opened and name):
            given = table.spec.weights
            chunks = [] if given is None else [{"ids": given.ids, "values": given.rows}]
            return lambda _: chunks, 0 if given is None else len(given.ids), ""
        links = opened.folder.chain(opened.manifest, name)
        described = opened.folder.describe(opened.step)
        check_dimension(table, [link.shards for link in links], described)
        rows, _ = reading.stored_rows(opened, name)
        saved_as = opened.manifest.save.base_name() if name == table.spec.name else ""
        _, shards = shard_of(table)
        room = -(-table.spec.capacity // shards) * shards
        if self._matching.on_overflow != "error" and rows.count > room:
            return Kept(rows, room, self._matching.on_overflow).chunks, room, ""
        return rows.chunks, rows.count, saved_as

    def finish(self, meta_graph: tf.MetaGraphDef) -> None:
        """Amends the exported graph in place, if it has tables."""
        if self._initializers:
            frozen.release_fed_arrays()
            if self._dense:
                _rewire(meta_graph, self._dense)
            for name, signature in self._signatures.items():
                meta_graph.signature_def[name].CopyFrom(signature)
            pruning.keep_what_is_served(meta_graph, self._initializers)


def _dense_weights(saver: tf.train.Saver, outputs: Mapping[str, Any]) -> dense.DenseWeights:
    """The variables that the outputs read, under the names by which this saver restores them."""
    graph = tf.get_default_graph()
    source = graph.as_graph_def()
    # Each kind of `ExportOutput`, and a user's own, keeps its tensors in other attributes.
    held = tf.nest.flatten([vars(output) for output in outputs.values()], expand_composites=True)
    tensors = [each.name for each in held if isinstance(each, (tf.Tensor, tf.Variable))]
    nodes, _ = graphs.needed_nodes(source, tensors, {})
    saving, _ = graphs.needed_nodes(source, [saver.saver_def.save_tensor_name], {})
    weights = dense.of_graph(graph, source, nodes, saving)
    with tf.name_scope(None):
        weights.build(_unlisted_variable)
    return weights


def _rewire(meta_graph: tf.MetaGraphDef, weights: dense.DenseWeights) -> None:
    graph, signatures = meta_graph.graph_def, meta_graph.signature_def.values()
    infos = [info for signature in signatures for info in signature.outputs.values()]
    nodes, _ = graphs.needed_nodes(graph, [t for i in infos for t in pruning.tensors_of(i)], {})
    pruning.set_snapshots(meta_graph, weights.rewire(Body(graph, nodes), graph.library))


def _unlisted_variable(dtype: tf.DType, shape: Any, name: str) -> Any:
    """A saver that the model makes must not look for it in the checkpoint."""
    return frozen.fed_variable(dtype, shape, name, collections=[])


class _ExportSaver(tf.train.Saver):
    def __init__(self, var_list: Any, restore: Callable[[tf.Session, Any], None]) -> None:
        super().__init__(var_list, sharded=True)
        self._restore_all = restore

    def restore(self, sess: tf.Session, save_path: Any) -> None:
        self._restore_all(sess, save_path)
