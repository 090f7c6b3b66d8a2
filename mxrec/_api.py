"""The public names that need TensorFlow. Each is also listed in `mxrec.__all__`.

Importing this registers mxrec's ops, their gradients and its collection with TensorFlow.
"""

from mxrec.runtime import requirements as _requirements  # noqa: F401 (it says what to install)

# isort: split
from mxrec.ascend.loops import get_report_steps_op as get_report_steps_op
from mxrec.checkpoint.savers.hook import CheckpointHook as CheckpointHook
from mxrec.checkpoint.savers.table_saver import EmbeddingTableSaver as EmbeddingTableSaver
from mxrec.checkpoint.savers.tf_saver import Saver as Saver
from mxrec.distributed.stopping import stop_requested as stop_requested
from mxrec.lifecycle import get_local_rank_size as get_local_rank_size
from mxrec.lifecycle import get_rank_id as get_rank_id
from mxrec.lifecycle import get_rank_size as get_rank_size
from mxrec.lifecycle import init as init
from mxrec.lifecycle import shutdown as shutdown
from mxrec.lookup.ahead import look_ahead as look_ahead
from mxrec.lookup.embeddings import LOCAL_EMBEDDING_COLLECTION as LOCAL_EMBEDDING_COLLECTION
from mxrec.lookup.embeddings import get_sparse_embedding as get_sparse_embedding
from mxrec.lookup.many import embedding_lookup_many as embedding_lookup_many
from mxrec.lookup.plain import embedding_lookup as embedding_lookup
from mxrec.lookup.pooled import embedding_lookup_sparse as embedding_lookup_sparse
from mxrec.lookup.pooled import safe_embedding_lookup_sparse as safe_embedding_lookup_sparse
from mxrec.optimizers.catalog import AdadeltaOptimizer as AdadeltaOptimizer
from mxrec.optimizers.catalog import AdagradOptimizer as AdagradOptimizer
from mxrec.optimizers.catalog import AdamOptimizer as AdamOptimizer
from mxrec.optimizers.catalog import AdamWOptimizer as AdamWOptimizer
from mxrec.optimizers.catalog import FtrlOptimizer as FtrlOptimizer
from mxrec.optimizers.catalog import MomentumOptimizer as MomentumOptimizer
from mxrec.optimizers.catalog import RMSPropOptimizer as RMSPropOptimizer
from mxrec.optimizers.catalog import RowWiseAdagradOptimizer as RowWiseAdagradOptimizer
from mxrec.optimizers.catalog import SGDOptimizer as SGDOptimizer
from mxrec.serving.session import export_saved_model as export_saved_model
from mxrec.session import session_config as session_config
from mxrec.table.registry import EMBEDDING_TABLE_COLLECTION as EMBEDDING_TABLE_COLLECTION
from mxrec.table.registry import INIT_HASHTABLE_COLLECTION as INIT_HASHTABLE_COLLECTION
from mxrec.table.registry import get_embedding_table as get_embedding_table
from mxrec.table.registry import get_existing_tables as get_existing_tables
from mxrec.table.registry import get_init_hashtable_op as get_init_hashtable_op
from mxrec.table.table import StaticEmbTable as StaticEmbTable
