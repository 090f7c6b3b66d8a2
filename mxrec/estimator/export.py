"""An Estimator's export, of stock ops.

TensorFlow's own export runs, so signatures, assets and names are as ever. Lookups read frozen
tables meanwhile, which get their rows straight from the checkpoint's files. What the signatures do
not need, and with it every op of mxrec's, is then cut out of the graph.
"""

from __future__ import annotations

import logging
import os
import tempfile
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from google.protobuf import text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from mxrec.checkpoint.load import one_shard
from mxrec.checkpoint.load.matching import Matching
from mxrec.checkpoint.offline import reading
from mxrec.checkpoint.savers.tf_saver import Saver, matching_of
from mxrec.checkpoint.storage.folder import check_local
from mxrec.checkpoint.storage.opening import Opened, Place
from mxrec.estimator import internals
from mxrec.lookup.reader import Read, substituting
from mxrec.runtime import compat
from mxrec.serving import frozen, pruning
from mxrec.table.registry import get_existing_tables, get_init_hashtable_op
from mxrec.table.table import InnerTable

_LOG = logging.getLogger("mxrec")


class Export:
    """One export, which rank 0 alone makes."""

    def __init__(self) -> None:
        self._matching = Matching()
        self._frozen: dict[InnerTable, frozen.FrozenTable] = {}
        self._initializers: list[str] = []

    def run(self, stock: Callable[[str], Any], base: Any) -> str:
        """Gives the new folder in `base`, which appears complete or not at all."""
        base = check_local("export_dir_base", os.fsdecode(base))
        os.makedirs(base, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".mxrec-export-", dir=base) as workspace:
            with substituting(self._read):
                made = Path(os.fsdecode(stock(workspace)))
            self._prune(made)
            version = int(made.name)
            while os.path.lexists(os.path.join(base, str(version))):
                version += 1
            os.rename(made, os.path.join(base, str(version)))
        return os.path.join(base, str(version))

    def _read(self, read: Read) -> tf.Tensor:
        if read.table not in self._frozen:
            with tf.init_scope(), tf.name_scope(None):
                self._frozen[read.table] = frozen.FrozenTable(read.table, _unlisted_variable)
        return self._frozen[read.table].read(read)

    def saver(self, of_model: Saver) -> tf.train.Saver:
        """The saver by which the stock export reads the checkpoint and writes the variables."""
        of_model.build()
        self._matching = matching_of(of_model)
        saved = internals.saved_variables(of_model) or compat.all_saveables()
        own = [variable for table in self._frozen.values() for variable in (table.ids, table.rows)]
        for variable in own:
            tf.add_to_collection(tf.GraphKeys.GLOBAL_VARIABLES, variable)
        self._initializers = [op.name for op in get_init_hashtable_op()]
        names = [table.name for table in get_existing_tables()]

        def restore(sess: tf.Session, prefix: Any) -> None:
            tf.train.Saver.restore(of_model, sess, prefix)
            place = Place(os.fsdecode(prefix), "checkpoint_path")
            if not self._frozen:
                return
            if frozen.is_export(place.path):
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
        for table, variables in self._frozen.items():
            ids = np.zeros(0, np.int64)
            chunks: Iterable[np.ndarray] = ()
            name = opened and self._matching.stored_name(
                table.spec.name, opened.folder, opened.manifest, live
            )
            if not name and table.spec.weights is not None:
                ids, chunks = table.spec.weights.ids, [table.spec.weights.rows]
            elif opened and name:
                links = opened.folder.chain(opened.manifest, name)
                source = opened.folder.describe(opened.step)
                one_shard.check_dimension(table, [link.shards for link in links], source)
                rows, _ = reading.stored_rows(opened, name)
                ids = np.concatenate([ids, *(chunk["ids"] for chunk in rows.chunks(["ids"]))])
                chunks = (chunk["values"] for chunk in rows.chunks(["ids", "values"]))
            if not len(ids):
                _LOG.warning(
                    "%sthe checkpoint has no row of it, so the export gives default_value for "
                    "every id; train it first, or export another checkpoint",
                    table.about,
                )
            yield from zip((variables.ids, variables.rows), frozen.arrange(table, ids, chunks))

    def _prune(self, folder: Path) -> None:
        model = SavedModel()
        binary, text = folder / "saved_model.pb", folder / "saved_model.pbtxt"
        if binary.exists():
            model.ParseFromString(binary.read_bytes())
        else:
            text_format.Parse(text.read_bytes(), model)
        for meta_graph in model.meta_graphs:
            pruning.keep_what_is_served(meta_graph, self._initializers)
        if binary.exists():
            binary.write_bytes(model.SerializeToString())
        else:
            text.write_bytes(text_format.MessageToString(model).encode())


def _unlisted_variable(dtype: tf.DType, shape: Any, name: str) -> Any:
    """A saver that the model makes must not look for it in the checkpoint."""
    return frozen.fed_variable(dtype, shape, name, collections=[])


class _ExportSaver(tf.train.Saver):
    def __init__(self, var_list: Any, restore: Callable[[tf.Session, Any], None]) -> None:
        super().__init__(var_list, sharded=True)
        self._restore_all = restore

    def restore(self, sess: tf.Session, save_path: Any) -> None:
        self._restore_all(sess, save_path)
