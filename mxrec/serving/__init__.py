"""SavedModels of stock TensorFlow ops, which load where mxrec is not. See docs/serving.md.

`follower` and `push` need no TensorFlow, and neither do the modules that they import.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["LiveModel", "export_saved_model"]

if TYPE_CHECKING:
    from mxrec.serving.live import LiveModel
    from mxrec.serving.session import export_saved_model
else:
    _HOMES = {"LiveModel": "live", "export_saved_model": "session"}

    def __getattr__(name: str) -> object:
        """Both names need TensorFlow, so they are imported at their first use."""
        if name not in __all__:
            raise AttributeError(f"module 'mxrec.serving' has no attribute {name!r}")
        importlib.import_module("mxrec._api")
        return getattr(importlib.import_module(f"mxrec.serving.{_HOMES[name]}"), name)

    def __dir__() -> "list[str]":
        return sorted({*globals(), *__all__})
