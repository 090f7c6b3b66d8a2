"""The communicator of this process."""

from __future__ import annotations

import threading

from mxrec.ascend import adapter, hccl, system
from mxrec.distributed.communicator import Communicator, LocalCommunicator
from mxrec.distributed.mpi import MpiCommunicator
from mxrec.runtime import state

_lock = threading.Lock()
_communicator: Communicator | None = None


def communicator() -> Communicator:
    """With several ranks, the first call in the process waits until all have made it."""
    global _communicator
    runtime = state.current()
    with _lock:
        if _communicator is None:
            _communicator = _choose(runtime)
        return _communicator


def _choose(runtime: state.Runtime) -> Communicator:
    if runtime.size == 1:
        return LocalCommunicator()
    mpi = MpiCommunicator(runtime)
    return hccl.choose(runtime, mpi) if adapter.runs_model() else mpi


def close() -> None:
    """Drops the communicator, and stops HCCL. The next runtime gets its own."""
    global _communicator
    with _lock:
        _communicator = None
    system.stop()
