"""A process that holds contenders and runs one when told to. It sleeps between its turns."""

from __future__ import annotations

import gc
import importlib
import itertools
import json
import os
import socket
import sys
import time
import traceback
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from benchmarks import checkpoint, contenders, inputs, machine, oracle, peers
from benchmarks.case import Case


class Worker:
    """Each public method is a command; arguments and results travel as JSON."""

    def __init__(self) -> None:
        self._contenders: dict[str, contenders.Contender] = {}
        self._batches: dict[str, Iterator[inputs.Batch]] = {}

    def build(self, name: str, fields: dict[str, Any], weigh: bool) -> dict[str, Any]:
        """Builds a contender, checks its arithmetic and, if asked, says what memory it took."""
        case = Case(**fields)
        make = contenders.find(case)
        if not gc.get_freeze_count():
            gc.freeze()  # or every collection walks all that the library imported
        before = _settled_bytes() if weigh else 0
        contender = self._contenders[name] = make(case)
        if case.released:
            assert sys.modules["mxrec"].__file__.startswith(os.environ[peers.RELEASE_VARIABLE])
        rank = sys.modules["mxrec"].get_rank_id() if case.ranks > 1 else 0
        samples = []
        for batch in oracle.trial(case, rank):
            prepared = contender.prepare(batch)
            start = time.perf_counter()
            samples.append(contender.step(prepared))
            seconds = time.perf_counter() - start
        if not case.is_model:
            oracle.check(case, rank, samples)
        self._batches[name] = itertools.islice(inputs.batches(case, rank), 1, None)
        return {
            "bytes": _settled_bytes() - before if weigh else None,
            "seconds": seconds,
            "distinct": len(np.unique(batch.numbers)),
            "samples": np.array(samples).tolist() if case.is_model else None,
            "versions": contender.versions(),
            "uses_mpi": "libmpi" in Path("/proc/self/maps").read_text(),
        }

    def turn(self, name: str, steps: int) -> dict[str, Any]:
        """Times `steps` steps, after one that refills the caches and brings ranks into line."""
        contender = self._contenders[name]
        first, *rest = map(contender.prepare, itertools.islice(self._batches[name], steps + 1))
        contender.step(first)
        before, seconds = contender.counters(), []
        for prepared in rest:
            start = time.perf_counter()
            contender.step(prepared)
            seconds.append(time.perf_counter() - start)
        counters = {key: value - before[key] for key, value in contender.counters().items()}
        return {"seconds": seconds, "counters": counters}

    def round_trips(self, count: int) -> list[float]:
        """The seconds that one byte takes to the other rank and back, in MPI alone."""
        from mpi4py import MPI

        world, byte, seconds = MPI.COMM_WORLD, bytearray(1), []
        for _ in range(count):
            start = time.perf_counter()
            for begin in (world.Irecv, world.Isend) if world.rank else (world.Isend, world.Irecv):
                request = begin(byte, 1 - world.rank)
                while not request.Test():
                    os.sched_yield()  # The wire needs a core too.
            seconds.append(time.perf_counter() - start)
        return seconds

    def checkpoint(self, name: str, folder: str, rounds: int) -> dict[str, list[float]]:
        return checkpoint.measure(self._contenders[name], Path(folder), rounds)

    def whole(self, name: str, folder: str, toy: bool) -> list[Any]:
        """The figures of a workload that builds and times everything itself."""
        gc.enable()
        module, function = name.split(".")
        workload = getattr(importlib.import_module(f"benchmarks.{module}"), function)
        importlib.import_module("mxrec").shutdown()
        found = workload(Path(folder), toy)
        return [each._replace(values=list(map(float, each.values))) for each in found]

    def drop(self) -> None:
        self._batches.clear()
        while self._contenders:
            self._contenders.popitem()[1].close()
        _settled_bytes()  # gives the memory back


def _settled_bytes() -> int:
    gc.collect()
    return machine.resident_bytes()


def serve(address: str) -> None:
    gc.disable()  # never in a timed step; `drop` collects
    worker = Worker()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        for line in connection.makefile():
            command, arguments = json.loads(line)
            try:
                reply = {"result": getattr(worker, command)(*arguments)}
            except Exception:
                reply = {"error": traceback.format_exc()}
            connection.sendall(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    if peers.RELEASE_VARIABLE in os.environ:  # It must come before the working directory.
        sys.path.insert(0, os.environ[peers.RELEASE_VARIABLE])
    serve(sys.argv[1])
