"""The public names that need TensorFlow. Each is also listed in `mxrec.__all__`.

Importing this registers mxrec's ops, their gradients and its collection with TensorFlow, and
arranges for the wraps by which TensorFlow's own classes treat a table as a variable.
"""

from mxrec import compat as _compat  # noqa: F401 (it says what to install)

# isort: split
from mxrec.checkpoint import embedded as _embedded  # noqa: F401 (for files that hold a table)
from mxrec.embedding.lifecycle import get_local_rank_size as get_local_rank_size
from mxrec.embedding.lifecycle import get_rank_id as get_rank_id
from mxrec.embedding.lifecycle import get_rank_size as get_rank_size
from mxrec.embedding.lifecycle import init as init
from mxrec.embedding.lifecycle import shutdown as shutdown
from mxrec.embedding.lookup.ahead import look_ahead as look_ahead
from mxrec.embedding.lookup.embeddings import (
    LOCAL_EMBEDDING_COLLECTION as LOCAL_EMBEDDING_COLLECTION,
)
from mxrec.embedding.lookup.embeddings import get_sparse_embedding as get_sparse_embedding
from mxrec.embedding.lookup.many import embedding_lookup_many as embedding_lookup_many
from mxrec.embedding.lookup.plain import embedding_lookup as embedding_lookup
from mxrec.embedding.lookup.pooled import embedding_lookup_sparse as embedding_lookup_sparse
from mxrec.embedding.lookup.pooled import (
    safe_embedding_lookup_sparse as safe_embedding_lookup_sparse,
)
from mxrec.embedding.lookup.top_k import top_k as top_k
from mxrec.embedding.optimizers import stock as _stock_optimizers
from mxrec.embedding.optimizers.catalog import AdadeltaOptimizer as AdadeltaOptimizer
from mxrec.embedding.optimizers.catalog import AdagradOptimizer as AdagradOptimizer
from mxrec.embedding.optimizers.catalog import AdamOptimizer as AdamOptimizer
from mxrec.embedding.optimizers.catalog import AdamWOptimizer as AdamWOptimizer
from mxrec.embedding.optimizers.catalog import FtrlOptimizer as FtrlOptimizer
from mxrec.embedding.optimizers.catalog import MomentumOptimizer as MomentumOptimizer
from mxrec.embedding.optimizers.catalog import RMSPropOptimizer as RMSPropOptimizer
from mxrec.embedding.optimizers.catalog import RowWiseAdagradOptimizer as RowWiseAdagradOptimizer
from mxrec.embedding.optimizers.catalog import SGDOptimizer as SGDOptimizer
from mxrec.embedding.table import table as _table
from mxrec.embedding.table.registry import EMBEDDING_TABLE_COLLECTION as EMBEDDING_TABLE_COLLECTION
from mxrec.embedding.table.registry import INIT_HASHTABLE_COLLECTION as INIT_HASHTABLE_COLLECTION
from mxrec.embedding.table.registry import get_embedding_table as get_embedding_table
from mxrec.embedding.table.registry import get_existing_tables as get_existing_tables
from mxrec.embedding.table.registry import get_init_hashtable_op as get_init_hashtable_op
from mxrec.embedding.table.table import StaticEmbTable as StaticEmbTable
from mxrec.runtime.ascend.loops import get_report_steps_op as get_report_steps_op
from mxrec.runtime.ranks.stopping import stop_requested as stop_requested
from mxrec.runtime.strings import string_ids as string_ids
from mxrec.serving.session import export_saved_model as export_saved_model
from mxrec.session import meta_graphs as _meta_graphs
from mxrec.session import stock_estimators as _stock_estimators
from mxrec.session import stock_savers as _stock_savers
from mxrec.session.configuration import session_config as session_config
from mxrec.session.hook import CheckpointHook as CheckpointHook
from mxrec.session.saver import Saver as Saver
from mxrec.session.table_saver import EmbeddingTableSaver as EmbeddingTableSaver

_table.ON_NEW_TABLE["session"] += [_stock_savers.install, _stock_optimizers.install]
_stock_estimators.install()
_meta_graphs.install()
