"""Runs contenders in alternating rounds, and turns their times into figures."""

from __future__ import annotations

import dataclasses
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import numpy as np

from benchmarks import machine, peers
from benchmarks.case import Case
from benchmarks.figures import Figure, interval
from benchmarks.remote import Remote

_TURN_SECONDS = 0.25  # slow contenders take fewer steps a turn, but never under three
# A precise race goes on until each ratio is known to within this share, or for this many rounds.
_PRECISION, _MOST_ROUNDS = 0.05, 150


class Entrant(NamedTuple):
    case: Case
    remote: Remote
    built: list[dict[str, Any]]  # from Worker.build, by rank
    turns: list[dict[str, Any]]  # from Worker.turn, of the slowest rank

    @property
    def seconds(self) -> np.ndarray:
        """The median step of each round."""
        return np.array([statistics.median(turn["seconds"]) for turn in self.turns])

    def per_step(self, counter: str) -> np.ndarray:
        return np.array([turn["counters"][counter] / len(turn["seconds"]) for turn in self.turns])


class Track:
    """Owns the workers, which outlive a workload because importing TensorFlow takes seconds."""

    def __init__(self, toy: bool, peer_folder: Path | None, scratch: Path) -> None:
        self.toy, self.scratch = toy, scratch
        self.reference = Case(batch=64, keys=26_000) if toy else Case()
        self.dims = (16,) if toy else (16, 64)
        self.copy_speed = machine.copy_speed(1 << (20 if toy else 29))
        self.versions: dict[str, str] = {}
        self.figures: list[Figure] = []
        self.entrants: dict[str, Entrant] = {}
        self._title = ""
        self._peer_folder = peer_folder
        self._remotes: dict[tuple[Path, int, float, int], Remote] = {}

    def enter(self, title: str, cases: dict[str, Case], weigh: bool = False) -> None:
        """Replaces the contenders. Without peers, theirs are left out."""
        self.clear()
        self._title = title
        if self._peer_folder is None:
            cases = {
                name: case
                for name, case in cases.items()
                if case.library not in peers.NAMES and not case.released
            }
        # A process has one mxrec runtime, so each setting of it needs a worker to itself.
        settings: list[tuple[str, int]] = []
        for name, case in cases.items():
            python, seat = Path(sys.executable), 0
            variables = peers.VARIABLES.get(case.library, {})
            if case.released:
                seat = -2
                variables = {peers.RELEASE_VARIABLE: str(peers.release(self._peer_folder))}
            elif case.library in peers.NAMES:
                python = peers.python(self._peer_folder, case.library)
            elif case.library != "stock" and case.ranks == 1:
                settings.append((case.backend, case.threads))
                seat = list(dict.fromkeys(settings)).index(settings[-1])
            key = (python, case.ranks, case.delay, seat)
            if key not in self._remotes:
                self._remotes[key] = Remote(python, case.ranks, case.delay, variables)
            self.entrants[name] = Entrant(case, self._remotes[key], [], [])
        for name, entrant in self.entrants.items():
            entrant.remote.send("build", name, dataclasses.asdict(entrant.case), weigh)
        for entrant in self.entrants.values():
            entrant.built.extend(entrant.remote.receive())
            self.versions.update(entrant.built[0]["versions"])

    def race(
        self,
        title: str,
        cases: dict[str, Case],
        steps: int = 10,
        rounds: int = 15,
        floor: float | None = None,
        precise: Sequence[tuple[str, str]] = (),
    ) -> None:
        """Gives each contender one turn a round, and records its step time.

        `floor` is the target for mxrec's step over the floor. It goes on past `rounds` until the
        ratio of each pair in `precise` is known well enough.
        """
        self.enter(title, cases)
        names = list(self.entrants)
        for round_ in range(2 if self.toy else _MOST_ROUNDS if precise else rounds):
            if round_ >= rounds and all(self._is_precise(*pair) for pair in precise):
                break
            for name in reversed(names) if round_ % 2 else names:
                entrant = self.entrants[name]
                last = entrant.seconds[-1] if entrant.turns else entrant.built[0]["seconds"]
                count = 2 if self.toy else int(np.clip(_TURN_SECONDS / last, 3, steps))
                turns = entrant.remote.call("turn", name, count)
                entrant.turns.append(max(turns, key=lambda t: statistics.median(t["seconds"])))
        for name, (case, _, built, _) in self.entrants.items():
            seconds = self.entrants[name].seconds
            self.record(f"{name}: step", seconds * 1e3, " ms")
            if case.library.startswith("mxrec") and not case.is_model:
                moved = case.ranks * case.floor_bytes(built[0]["distinct"])
                least = moved / statistics.median(self.copy_speed)
                self.record(f"{name}: step over the floor", seconds / least, "×", at_most=floor)

    def _is_precise(self, one: str, other: str) -> bool:
        if other not in self.entrants:
            return True
        ratios = self.entrants[one].seconds / self.entrants[other].seconds
        return np.abs(np.divide(interval(ratios), np.median(ratios)) - 1).max() <= _PRECISION

    def speed(self, name: str, over: str, at_least: float | None = None) -> None:
        """Records how many times more ids a second `name` handles, round by round."""
        if over in self.entrants:
            ours, other = self.entrants[name], self.entrants[over]
            ratios = other.seconds / ours.seconds * ours.case.ranks / other.case.ranks
            rival = None if other.case.library.startswith("mxrec") else over
            self.record(f"{name}: speed over {over}", ratios, "×", at_least=at_least, rival=rival)

    def cost(self, name: str, over: str, at_most: float) -> None:
        ratios = self.entrants[name].seconds / self.entrants[over].seconds
        self.record(f"{name}: time over {over}", ratios, "×", at_most=at_most)

    def record(self, measure: str, values: Any, unit: str, **more: Any) -> None:
        values = np.atleast_1d(values).astype(float).tolist()
        self.figures.append(Figure(self._title, measure, values, unit, **more))

    def delegate(self, name: str) -> None:
        """Records the figures of `benchmarks.MODULE.FUNCTION(folder, toy)`, run in a worker."""
        if not self.toy:
            self.stop_workers()  # It gets a fresh process, and all of the memory.
        key = (Path(sys.executable), 1, 0, -1)
        if key not in self._remotes:
            self._remotes[key] = Remote(*key[:3], {})
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            [found] = self._remotes[key].call("whole", name, folder, self.toy)
        self.figures += [Figure(*fields) for fields in found]

    def clear(self) -> None:
        for remote in {entrant.remote for entrant in self.entrants.values()}:
            remote.call("drop")
        self.entrants = {}

    def stop_workers(self) -> None:
        self.entrants = {}
        while self._remotes:
            self._remotes.popitem()[1].close()
