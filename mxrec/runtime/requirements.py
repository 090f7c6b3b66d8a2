"""Importing this says what to install where TensorFlow is missing, as pip may not bring one."""

import importlib.util

if importlib.util.find_spec("tensorflow") is None:
    raise ModuleNotFoundError(
        "mxrec needs TensorFlow 1.15 or later, and this Python has none: run "
        "`pip install tensorflow`. On an Ascend host, install the one that its adapter needs, "
        "such as tensorflow-cpu==1.15 or tensorflow-cpu==2.6.5",
        name="tensorflow",
    )
