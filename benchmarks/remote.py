"""The driver's end of a worker: starts it, as one process or several ranks, and talks to it."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO, Any

from benchmarks.delay_line import DelayLine

ROOT = Path(__file__).resolve().parent.parent
_REPLY_SECONDS = 600
# MPICH would otherwise see one machine, and use its shared memory.
_OVER_THE_WIRE = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp"}


class Remote:
    def __init__(self, python: Path, ranks: int, delay: float, variables: dict[str, str]) -> None:
        self._ranks = ranks
        self._streams: list[IO[str]] = []
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        address = os.path.join(self._folder.name, "socket")
        command = [str(python), "-m", "benchmarks.worker", address]
        if delay:
            first, second = ([*enter, *command] for enter in DelayLine(delay).enter)
            command = [_mpiexec(), "-n", "1", *first, ":", "-n", "1", *second]
            variables = {**variables, **_OVER_THE_WIRE}
        elif ranks > 1:
            command = [_mpiexec(), "-n", str(ranks), *command]
        # Each rank has its own connection, since ranks that wait in MPI keep a core busy.
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address)
        self._listener.listen()
        self._listener.settimeout(0.1)
        # NumPy's idle BLAS threads spin, and no contender uses them.
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        environment.update(variables)
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def send(self, command: str, *arguments: Any) -> None:
        """Starts a method of `Worker` on every rank."""
        while len(self._streams) < self._ranks:
            if self._process.poll() is not None:
                raise self._died()
            with contextlib.suppress(socket.timeout), self._listener.accept()[0] as connection:
                connection.settimeout(_REPLY_SECONDS)
                self._streams.append(connection.makefile("rw"))
        for stream in self._streams:
            print(json.dumps([command, arguments]), file=stream, flush=True)

    def receive(self) -> list[Any]:
        """Waits for the oldest unanswered command, and returns each rank's result."""
        results = []
        for stream in self._streams:
            line = stream.readline()
            if not line:
                raise self._died()
            reply = json.loads(line)
            if "error" in reply:
                raise RuntimeError(f"a worker raised:\n{reply['error']}")
            results.append(reply["result"])
        return results

    def call(self, command: str, *arguments: Any) -> list[Any]:
        self.send(command, *arguments)
        return self.receive()

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()
        for stream in self._streams:
            with contextlib.suppress(OSError):
                stream.close()
        self._listener.close()
        self._folder.cleanup()

    def _died(self) -> RuntimeError:
        status = self._process.wait()
        ending = self._log.read_text(errors="replace")[-2000:]
        return RuntimeError(f"a worker ended with status {status}:\n{ending}")


def _mpiexec() -> str:
    beside_python = os.path.dirname(sys.executable)
    found = shutil.which("mpiexec", path=beside_python) or shutil.which("mpiexec")
    if found is None:
        raise RuntimeError("two ranks need mpiexec, which was not found: pip install mpich mpi4py")
    return found
