"""How long a disk needs for scattered reads alone, with many under way and no page cache."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import platform
import time
from pathlib import Path

import numpy as np

_DEPTH = 256
# io_setup, io_destroy, io_submit and io_getevents.
_CALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}
_LIBC = ctypes.CDLL(None, use_errno=True)


def _call(which: int, *arguments: int) -> int:
    numbers = (_CALLS[platform.machine()][which], *arguments)
    result: int = _LIBC.syscall(*map(ctypes.c_long, numbers))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def open_file_in(folder: Path) -> Path:
    """The path by which this process reaches its one open file in a folder, named or not."""
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(path).startswith(f"{folder.resolve()}/"):
                return path
    raise FileNotFoundError(f"no file in {folder} is open")


def read_seconds(path: Path, offsets: np.ndarray, size: int) -> float:
    """Reads the whole sectors that hold `size` bytes at each offset, in the offsets' order."""
    with contextlib.ExitStack() as stack:
        file = os.open(path, os.O_RDONLY | os.O_DIRECT)
        stack.callback(os.close, file)
        memory = mmap.mmap(-1, 2 * 4096 + size)
        try:
            sector = os.preadv(file, [memoryview(memory)[:512]], 0)
        except OSError:
            sector = 4096
        context = np.zeros(1, np.int64)
        _call(0, _DEPTH, context.ctypes.data)
        queue = int(context[0])
        stack.callback(_call, 1, queue)

        requests = np.zeros((len(offsets), 8), np.int64)  # Each is Linux's struct iocb.
        requests[:, 2] = file << 32
        requests[:, 3] = np.frombuffer(memory, np.uint8).ctypes.data
        requests[:, 5] = offsets // sector * sector
        requests[:, 4] = -(-(offsets + size) // sector) * sector - requests[:, 5]
        pointers = requests.ctypes.data + 64 * np.arange(len(offsets))
        events = np.zeros((len(offsets), 4), np.int64)
        start, sent, ended = time.perf_counter(), 0, 0
        while ended < len(offsets):
            more = min(len(offsets) - sent, _DEPTH - (sent - ended))
            sent += _call(2, queue, more, pointers.ctypes.data + 8 * sent)
            least = min(sent - ended, _DEPTH // 4)
            ended += _call(3, queue, least, sent - ended, events.ctypes.data + 32 * ended, 0)
        seconds = time.perf_counter() - start
    if events[:, 2].sum() != requests[:, 4].sum():
        raise OSError(f"some reads of {path} failed")
    return seconds
