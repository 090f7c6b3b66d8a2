"""The communicator of this process."""

from __future__ import annotations

import logging
import os
import socket
import threading
from typing import Any, Iterator, Sequence

from mxrec.backends.device import adapter, system
from mxrec.distributed.communicator import Communicator, LocalCommunicator
from mxrec.distributed.hccl import HcclCommunicator
from mxrec.distributed.mpi import MpiCommunicator
from mxrec.runtime import ascend, state

_LOG = logging.getLogger("mxrec")
_DEVICE_VARIABLES = ("ASCEND_DEVICE_ID", "DEVICE_ID", "ASCEND_RT_VISIBLE_DEVICES")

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
    if not adapter.runs_model():
        return mpi
    # Hosts differ in their environments, and all ranks must choose alike.
    device = [socket.gethostname(), *map(os.environ.get, _DEVICE_VARIABLES)]
    own = [device, ascend.hccl_obstacle(mpi.size, os.environ) if adapter.in_use() else None]
    devices, obstacles = zip(*mpi.gather_values("the NPUs of the ranks", own))
    obstacle = next(_obstacles(devices, obstacles), None)
    if obstacle is not None:
        _LOG.warning("ranks exchange through the host by MPI, not by HCCL: %s", obstacle)
    return HcclCommunicator(runtime) if adapter.in_use() and obstacle is None else mpi


def _obstacles(devices: Sequence[Any], own: Sequence[str | None]) -> Iterator[str]:
    for rank, device in enumerate(devices):
        if devices.index(device) < rank:
            yield (
                f"ranks {devices.index(device)} and {rank} share one NPU; unset ASCEND_DEVICE_ID "
                "and DEVICE_ID, or give each rank its own"
            )
        if own[rank] is not None:
            yield f"on rank {rank}, {own[rank]}"


def close() -> None:
    """Drops the communicator, and stops HCCL. The next runtime gets its own."""
    global _communicator
    with _lock:
        _communicator = None
    system.stop()
