"""Keras 3 layers on mxrec's tables, and what training and serving them takes. See docs/keras.md."""

from mxrec.runtime import requirements as _requirements  # noqa: F401 (it says what to install)

# isort: split
from mxrec.keras import requirements  # First: the others would fail less clearly.

requirements.check()

from mxrec.keras import callbacks, layers  # noqa: E402
from mxrec.keras.distributed import DistributedOptimizer  # noqa: E402
from mxrec.keras.export import export_saved_model  # noqa: E402
from mxrec.keras.holder import get_tables  # noqa: E402

__all__ = ["DistributedOptimizer", "callbacks", "export_saved_model", "get_tables", "layers"]
