"""Embedding tables of fixed size for TensorFlow, keyed by raw int64 ids. See docs/api.md."""

import importlib
from types import ModuleType

from mxrec.runtime import requirements as _requirements  # noqa: F401 (it says what to install)

# isort: split
from mxrec import distributed
from mxrec._version import __version__
from mxrec.checkpoint import CheckpointHook, EmbeddingTableSaver, Saver, latest_step, read_table
from mxrec.distributed.stopping import stop_requested
from mxrec.lifecycle import (
    get_local_rank_size,
    get_rank_id,
    get_rank_size,
    init,
    shutdown,
    version,
)
from mxrec.lookup.embeddings import LOCAL_EMBEDDING_COLLECTION, get_sparse_embedding
from mxrec.lookup.plain import embedding_lookup
from mxrec.lookup.pooled import embedding_lookup_sparse, safe_embedding_lookup_sparse
from mxrec.optimizers.catalog import (
    AdadeltaOptimizer,
    AdagradOptimizer,
    AdamOptimizer,
    AdamWOptimizer,
    FtrlOptimizer,
    MomentumOptimizer,
    RMSPropOptimizer,
    RowWiseAdagradOptimizer,
    SGDOptimizer,
)
from mxrec.serving import export_saved_model
from mxrec.session import session_config
from mxrec.specs.table import EmbDistributionStrategy
from mxrec.table.registry import (
    EMBEDDING_TABLE_COLLECTION,
    INIT_HASHTABLE_COLLECTION,
    get_embedding_table,
    get_existing_tables,
    get_init_hashtable_op,
)
from mxrec.table.table import StaticEmbTable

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
    "embedding_lookup_sparse",
    "export_saved_model",
    "get_embedding_table",
    "get_existing_tables",
    "get_init_hashtable_op",
    "get_local_rank_size",
    "get_rank_id",
    "get_rank_size",
    "get_sparse_embedding",
    "init",
    "latest_step",
    "read_table",
    "safe_embedding_lookup_sparse",
    "session_config",
    "shutdown",
    "stop_requested",
    "version",
]


def __getattr__(name: str) -> ModuleType:
    """Imports `mxrec.keras` and `mxrec.estimator` at first use: not every TensorFlow has them."""
    if name in ("keras", "estimator"):
        return importlib.import_module(f"mxrec.{name}")
    raise AttributeError(f"module 'mxrec' has no attribute {name!r}")
