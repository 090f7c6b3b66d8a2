"""Two hosts, as network namespaces, joined by a wire that delays every packet. It needs root.

Linux's netem does the same, but many kernels are built without it.
"""

from __future__ import annotations

import collections
import ctypes
import fcntl
import os
import select
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

_CLONE_NEWNET, _SET_TIMER_SLACK = 0x40000000, 29
_TUNSETIFF, _ETHERNET_FRAMES = 0x400454CA, 0x1002
_LARGEST_PACKET = 65_000
# MPI finds a host's interfaces in /sys, which shows those of whoever mounted it.
_WITH_OWN_SYS = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs none /sys && exec "$@"', "sh"]
_LIBC = ctypes.CDLL(None, use_errno=True)


def _make_host(address: str) -> tuple[int, int]:
    """Moves this thread into a new namespace, and gives that and its end of the wire."""
    if _LIBC.unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "a network namespace cannot be made; run this as root")
    wire = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(wire, _TUNSETIFF, struct.pack("16sH", b"wire", _ETHERNET_FRAMES))
    commands = f"link set lo up\naddress add {address}/24 dev wire\n"
    commands += f"link set wire mtu {_LARGEST_PACKET} up\n"
    subprocess.run(["ip", "-batch", "-"], input=commands.encode(), check=True)
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY), wire


class DelayLine:
    """`enter` has, for each host, the start of a command that runs there."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        with ThreadPoolExecutor(1) as thread:
            (one, first), (other, second) = thread.map(_make_host, ["192.0.2.1", "192.0.2.2"])
        self.enter = [
            ["nsenter", f"--net=/proc/{os.getpid()}/fd/{host}", *_WITH_OWN_SYS]
            for host in (one, other)
        ]
        self._far_end = {first: second, second: first}
        threading.Thread(target=self._carry, daemon=True).start()

    def _carry(self) -> None:
        _LIBC.prctl(_SET_TIMER_SLACK, 1)  # Or each wait would be up to 50 µs longer.
        on_the_way: collections.deque[tuple[float, int, bytes]] = collections.deque()
        while True:
            wait = max(on_the_way[0][0] - time.perf_counter(), 0) if on_the_way else None
            for end in select.select(list(self._far_end), [], [], wait)[0]:
                due = time.perf_counter() + self._seconds
                on_the_way.append((due, self._far_end[end], os.read(end, 1 << 16)))
            while on_the_way and on_the_way[0][0] <= time.perf_counter():
                os.write(*on_the_way.popleft()[1:])
