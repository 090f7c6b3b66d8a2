"""A worker in this process and parameter servers in their own, all on loopback."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import socket
import subprocess
import sys

import tensorflow.compat.v1 as tf

WORKER = "/job:worker/task:0"

_servers: list[subprocess.Popen[bytes]] = []


def devices(servers: int) -> list[str]:
    return [f"/job:ps/task:{task}/device:CPU:0" for task in range(servers)]


@functools.lru_cache(maxsize=None)
def worker(library: str, servers: int) -> tf.distribute.Server:
    """Starts the cluster, which lasts as long as this process."""
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(1 + servers)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        own, *others = (f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes)
    jobs = {"worker": [own], "ps": others}
    command = [sys.executable, "-m", __name__, library, json.dumps(jobs)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    started = [subprocess.Popen([*command, str(n)], **pipes) for n in range(servers)]  # type: ignore[call-overload]
    _servers.extend(started)
    if not all(process.stdout.readline() for process in started):
        raise RuntimeError(f"a parameter server of {library} has not started")
    return tf.distribute.Server(jobs, "worker", 0)


def _serve(library: str, jobs: str, task: str) -> None:
    if library == "mxrec":  # The servers share this machine's cores.
        importlib.import_module("benchmarks.contenders.mxrec_session").configure("native", 1)
    else:
        importlib.import_module(f"benchmarks.contenders.{library}")
    server = tf.distribute.Server(json.loads(jobs), "ps", int(task))
    print(server.target, flush=True)
    sys.stdin.read()  # It ends when the worker does.
    os._exit(0)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
