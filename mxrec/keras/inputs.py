"""What becomes of ids on their way to a layer."""

from __future__ import annotations

import weakref
from typing import Any

# What each model was first called with, which Keras itself records without the dtypes.
first_inputs: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
