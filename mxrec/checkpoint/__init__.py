"""Checkpoints of tables. docs/checkpoints.md has the manual and the format.

`format`, `storage` and `offline` need no TensorFlow. `format`, `load.one_shard` and `packing` work
on arrays from anywhere, and the rest on arrays in folders.
"""

from mxrec.checkpoint.offline.reading import read_table
from mxrec.checkpoint.savers.hook import CheckpointHook
from mxrec.checkpoint.savers.table_saver import EmbeddingTableSaver
from mxrec.checkpoint.savers.tf_saver import Saver
from mxrec.checkpoint.storage.opening import latest_step

__all__ = ["CheckpointHook", "EmbeddingTableSaver", "Saver", "latest_step", "read_table"]
