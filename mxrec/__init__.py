"""Embedding tables of fixed size for TensorFlow, keyed by raw int64 ids. See docs/api.md."""

import importlib
from typing import TYPE_CHECKING

from mxrec._version import __version__, version
from mxrec.runtime import exiting as _exiting  # noqa: F401 (its exit handler must be the last to run)

__all__ = [
    "EMBEDDING_TABLE_COLLECTION",
    "INIT_HASHTABLE_COLLECTION",
    "LOCAL_EMBEDDING_COLLECTION",
    "AdadeltaOptimizer",
    "AdagradOptimizer",
    "AdamOptimizer",
    "AdamWOptimizer",
    "CheckpointHook",
    "EmbDistributionStrategy",
    "EmbeddingTableSaver",
    "FtrlOptimizer",
    "MomentumOptimizer",
    "RMSPropOptimizer",
    "RowWiseAdagradOptimizer",
    "SGDOptimizer",
    "Saver",
    "StaticEmbTable",
    "__version__",
    "distributed",
    "embedding_lookup",
    "embedding_lookup_many",
    "embedding_lookup_sparse",
    "export_saved_model",
    "get_embedding_table",
    "get_existing_tables",
    "get_init_hashtable_op",
    "get_local_rank_size",
    "get_rank_id",
    "get_rank_size",
    "get_report_steps_op",
    "get_sparse_embedding",
    "init",
    "latest_step",
    "look_ahead",
    "read_changes",
    "read_table",
    "safe_embedding_lookup_sparse",
    "session_config",
    "shutdown",
    "stop_requested",
    "string_ids",
    "top_k",
    "version",
]

# Where the names are that need no TensorFlow. All others are in `_api`.
_HOMES = {
    "EmbDistributionStrategy": "mxrec.config.table_spec",
    "latest_step": "mxrec.checkpoint",
    "read_changes": "mxrec.checkpoint",
    "read_table": "mxrec.checkpoint",
}
_PACKAGES = ("checkpoint", "distributed", "estimator", "feature_column", "keras", "serving")

if TYPE_CHECKING:
    from mxrec import checkpoint as checkpoint
    from mxrec import distributed
    from mxrec import estimator as estimator
    from mxrec import feature_column as feature_column
    from mxrec import keras as keras
    from mxrec import serving as serving
    from mxrec._api import *  # noqa: F403
    from mxrec.checkpoint import latest_step, read_changes, read_table
    from mxrec.config.table_spec import EmbDistributionStrategy
else:

    def __getattr__(name: str) -> object:
        """Imports a name at its first use, since TensorFlow is slow to import and may be absent."""
        if name in _PACKAGES:
            return importlib.import_module(f"mxrec.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'mxrec' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_HOMES.get(name, "mxrec._api")), name)
        return globals()[name]

    def __dir__() -> "list[str]":
        return sorted({*globals(), *__all__})
