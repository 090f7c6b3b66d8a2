"""Checkpoints of tables. docs/checkpoints.md has the manual and the format.

`format`, `storage` and `offline` need no TensorFlow. `format`, `load.one_shard` and `packing` work
on arrays from anywhere, and the rest on arrays in folders.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "CheckpointHook",
    "EmbeddingTableSaver",
    "Saver",
    "latest_step",
    "read_changes",
    "read_table",
]

if TYPE_CHECKING:
    from mxrec.checkpoint.offline.changes import read_changes
    from mxrec.checkpoint.offline.reading import read_table
    from mxrec.checkpoint.savers.hook import CheckpointHook
    from mxrec.checkpoint.savers.table_saver import EmbeddingTableSaver
    from mxrec.checkpoint.savers.tf_saver import Saver
    from mxrec.checkpoint.storage.opening import latest_step
else:
    # The others are the savers.
    _HOMES = {
        "latest_step": "mxrec.checkpoint.storage.opening",
        "read_changes": "mxrec.checkpoint.offline.changes",
        "read_table": "mxrec.checkpoint.offline.reading",
    }

    def __getattr__(name: str) -> object:
        """Imports a name at its first use: the savers need TensorFlow, and the rest NumPy."""
        if name not in __all__:
            raise AttributeError(f"module 'mxrec.checkpoint' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES.get(name, "mxrec")), name)

    def __dir__() -> "list[str]":
        return sorted({*globals(), *__all__})
