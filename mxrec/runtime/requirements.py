"""Importing this imports TensorFlow, or says what to install, as pip may not have brought one.

Each public package that needs TensorFlow begins with it.
"""

try:
    import tensorflow  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "tensorflow":
        raise
    raise ModuleNotFoundError(
        "mxrec needs TensorFlow 1.15 or later for all but reading checkpoints, and this Python has "
        "none: run `pip install tensorflow`. On an Ascend host, install the one that its adapter "
        "needs, such as tensorflow-cpu==1.15 or tensorflow-cpu==2.6.5",
        name="tensorflow",
    ) from None
