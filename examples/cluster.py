"""Runs an Estimator script as a chief, a worker, two parameter servers and an evaluator.

Each is a process on this machine, with a `TF_CONFIG` of loopback addresses. TensorFlow's servers
have no authentication, and listen on every interface whatever their address: use a firewall on a
network that you do not trust. It needs Linux.

python examples/cluster.py examples/movielens_wide_and_deep.py [the script's arguments]
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from typing import IO

TASKS = [("ps", 0), ("ps", 1), ("chief", 0), ("worker", 0), ("evaluator", 0)]
# The job is done when these are. A server never ends, and a late worker has nothing left to do.
AWAITED = {"chief 0", "evaluator 0"}
PR_SET_PDEATHSIG = 1


def addresses() -> dict[str, list[str]]:
    """A free port for each task but the evaluator, which only reads checkpoints."""
    cluster: dict[str, list[str]] = {}
    with contextlib.ExitStack() as probes:
        for job, _ in TASKS[:-1]:
            probe = probes.enter_context(socket.socket())
            probe.bind(("127.0.0.1", 0))
            cluster.setdefault(job, []).append(f"127.0.0.1:{probe.getsockname()[1]}")
    return cluster


def start(command: list[str], config: object) -> subprocess.Popen[str]:
    """Linux kills the process when this one ends, even if that is by SIGKILL."""
    prctl = ctypes.CDLL(None).prctl
    return subprocess.Popen(
        [sys.executable, "-u", *command],
        env={**os.environ, "TF_CONFIG": json.dumps(config)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL)),
    )


def relay(name: str, lines: IO[str]) -> None:
    for line in lines:
        print(f"[{name}] {line}", end="", flush=True)


def wait(processes: dict[str, subprocess.Popen[str]]) -> int:
    """The job's exit status, once it is done or one of its tasks has failed."""
    running = {process.pid: name for name, process in processes.items()}
    while AWAITED & set(running.values()):
        name = running.pop(os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT).si_pid)  # type: ignore[union-attr]
        if processes[name].wait():
            print(f"{name} failed with status {processes[name].returncode}", file=sys.stderr)
            return 1
    return 0


def main(command: list[str]) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    cluster, processes, relays = addresses(), {}, []
    try:
        for job, index in TASKS:
            config = {"cluster": cluster, "task": {"type": job, "index": index}}
            processes[f"{job} {index}"] = start(command, config)
        for name, process in processes.items():
            relays.append(threading.Thread(target=relay, args=(name, process.stdout), daemon=True))
            relays[-1].start()
        return wait(processes)
    finally:
        for process in processes.values():
            process.kill()
            process.wait()
        for thread in relays:
            thread.join(5)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
