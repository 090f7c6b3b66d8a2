"""Checkpoints of tables. docs/checkpoints.md has the manual and the format.

`header`, `pieces`, `merging`, `restoring` and `packing` work on arrays from anywhere. The rest
keeps such arrays in folders.
"""

from mxrec.checkpoint.hook import CheckpointHook
from mxrec.checkpoint.opening import latest_step
from mxrec.checkpoint.paired_saver import Saver
from mxrec.checkpoint.reading import read_table
from mxrec.checkpoint.saver import EmbeddingTableSaver

__all__ = ["CheckpointHook", "EmbeddingTableSaver", "Saver", "latest_step", "read_table"]
