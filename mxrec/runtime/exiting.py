"""What runs at exit after every handler that the program registers once it has imported mxrec.

Those handlers may still train and save. Python runs the latest first, so a module that is imported
only at its first use adds its callback to `last`, and not to `atexit`.
"""

import atexit
import contextlib
import logging  # noqa: F401 (its own handler, which closes the logs, must run after ours)

last = contextlib.ExitStack()
atexit.register(last.close)
