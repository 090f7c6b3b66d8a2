"""The time and memory of the commands that look into, erase from, convert and plan a table."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
from pathlib import Path
from typing import Iterator

import numpy as np

from benchmarks import inputs, machine
from benchmarks.figures import Figure
from benchmarks.machine import seconds_of
from mxrec import cli, read_table
from mxrec.format import manifest, writing
from mxrec.format.contents import NO_PROGRESS, Chunk
from mxrec.format.folder import Folder
from mxrec.format.header import GROUPS, Header
from mxrec.format.offline import erasing, shard_files

_DIM = 4
_CHUNK = 1 << 20
_ERASED = 1000
_MOST_MEGABYTES = 256


def _store(path: Path, rows: int) -> None:
    """A whole save, written directly, as training so many rows would take most of the time."""
    header = Header(_DIM, rows, NO_PROGRESS, {**dict.fromkeys(GROUPS, 0), "rows": rows})
    random = np.random.default_rng(0)

    def chunks() -> Iterator[Chunk]:
        for start in range(0, rows, _CHUNK):
            numbers = np.arange(start, min(start + _CHUNK, rows))
            ticks = random.integers(0, 10**6, len(numbers))
            yield {
                "rows.ids": inputs.ids_of(numbers),
                "rows.values": random.random((len(numbers), _DIM), np.float32),
                "rows.counts": (rows // random.integers(1, rows + 1, len(numbers))).astype("u4"),
                "rows.times": 1_700_000_000 + ticks,
                "rows.ticks": ticks,
            }

    folder, save = Folder(path), manifest.Save(1, "0" * 16)
    plan = writing.Plan(save, {"item"})
    with shard_files.saving(folder, plan):
        checksums = shard_files.write(folder, save, 0, 0, header.arrays(), chunks(), lambda _: None)
        shards = [manifest.shard_entry(header, checksums)]
        writing.publish(folder, plan, [manifest.table_entry("item", None, shards)])


def _read(files: list[Path]) -> None:
    block = bytearray(1 << 20)
    for path in files:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(block):
                pass


def _copy(files: list[Path], folder: Path) -> None:
    folder.mkdir()
    for path in files:
        with open(path, "rb") as source, open(folder / path.name, "wb") as copy:
            shutil.copyfileobj(source, copy, 1 << 20)
            copy.flush()
            os.fsync(copy.fileno())


def _run(arguments: list[object]) -> tuple[float, float]:
    """A command's seconds, and the megabytes by which it has raised the process's memory."""
    before = machine.resident_bytes()
    machine.reset_peak()

    def command() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            assert cli.main(list(map(str, arguments))) == 0

    return seconds_of(command), (machine.peak_bytes() - before) / 1e6


def _at_size(scratch: Path, rows: int, rounds: int) -> Iterator[Figure]:
    folder, made, sample, going = (scratch / n for n in ("ckpt", "made", "ids.npz", "ids.txt"))
    _store(folder, rows)
    np.savez(sample, item=inputs.ids_of(np.random.default_rng(1).integers(0, rows, rows)))
    commands: dict[str, tuple[str, list[object]]] = {
        "inspect": ("read", ["inspect", folder, "--table", "item"]),
        "inspect --top --id": ("read", ["inspect", folder, "--top", 100, "--id", 1, 2]),
        "erase": ("copy", ["erase", folder, "--table", "item", "--ids", going]),
        "convert --keep-top": ("copy", ["convert", folder, made, "--keep-top", rows // 2]),
        "convert --dim": ("copy", ["convert", folder, made, "--dim", _DIM // 2]),
        "plan": ("read of the sample", ["plan", sample, "--memory", "1G"]),
    }
    found: dict[str, list[tuple[float, float, float]]] = {name: [] for name in commands}
    for number in range(rounds):
        np.savetxt(going, inputs.ids_of(np.arange(number, rows, rows // _ERASED)), "%d")
        files = list(folder.glob("*/*.npy"))
        plain = {
            "read": seconds_of(_read, files),
            "read of the sample": seconds_of(_read, [sample]),
            "copy": seconds_of(_copy, files, made),
        }
        for name, (peer, arguments) in commands.items():
            shutil.rmtree(made, ignore_errors=True)
            seconds, megabytes = _run(arguments)
            found[name].append((seconds, seconds / plain[peer], megabytes))
    assert len(read_table(folder, "item", columns=["counts"])[0]) == rows - rounds * _ERASED
    shutil.rmtree(folder)
    for name, (peer, _) in commands.items():
        seconds, ratios, memory = zip(*found[name])
        case = f"{rows:,} rows"
        yield Figure(case, f"{name}: time", seconds, " s")
        yield Figure(case, f"{name}: time over a plain {peer}", ratios, "×")
        yield Figure(case, f"{name}: extra memory", memory, " MB", at_most=_MOST_MEGABYTES)


def commands(scratch: Path, toy: bool) -> list[Figure]:
    """Rows of 4 floats, in cached files. A copy is synced. Erase's pause of 1 s is left out."""
    pause, erasing.GRACE_SECS = erasing.GRACE_SECS, 0
    try:
        sizes = [(4000, 1)] if toy else [(2_000_000, 3), (20_000_000, 1)]
        return [figure for rows, rounds in sizes for figure in _at_size(scratch, rows, rounds)]
    finally:
        erasing.GRACE_SECS = pause
