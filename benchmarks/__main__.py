"""Measures mxrec beside its peers. docs/benchmarks.md gives the method."""

from __future__ import annotations

import argparse
import datetime
import json
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from benchmarks import figures, machine, peers, report
from benchmarks.track import Track
from benchmarks.workloads import WORKLOADS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", metavar="NAME,...", help=f"some of {', '.join(WORKLOADS)}")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that it runs")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--no-peers", action="store_true", help="without TFRA, FBGEMM and the release"
    )
    which.add_argument(
        "--peers", type=Path, help="their environments (default: .venv-peers; with --toy, none)"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=report.DEFAULT_RESULTS,
        help="the JSON file to write; checkpoints are timed in its folder (default: %(default)s)",
    )
    options = parser.parse_args()

    options.only = options.only.split(",") if options.only else list(WORKLOADS)
    for name in options.only:
        if name not in WORKLOADS:
            parser.error(f"no workload is named {name!r}; choose from {', '.join(WORKLOADS)}")
    if not (options.peers or options.no_peers or options.toy):
        options.peers = peers.DEFAULT_FOLDER
    if options.peers:
        needed = {name: peers.python(options.peers, name) for name in peers.NAMES}
        needed["the last release"] = peers.release(options.peers)
        beside_release = {"release", "whole-model"}
        wanted = {
            "tfra": set(options.only) - {"release"},
            "fbgemm": set(options.only) & {"adagrad"},
            "the last release": set(options.only) & beside_release,
        }
        for name, path in needed.items():
            if wanted[name] and not path.exists():
                parser.error(
                    f"{name} is not installed in {options.peers}: run "
                    f"`python -m benchmarks.peers --peers {options.peers}`, or pass --no-peers"
                )
    return options


def run(track: Track, name: str) -> dict[str, Any]:
    """Runs a workload. If it fails, keeps its figures so far and the error."""
    workload, start, error = WORKLOADS[name], time.perf_counter(), None
    print(f"\n{name}: {workload.__doc__}", flush=True)
    track.figures = []
    try:
        workload(track)
        track.clear()
    except Exception:
        error = traceback.format_exc()
        track.stop_workers()
    seconds = time.perf_counter() - start
    print(figures.table(track.figures), error or f"({seconds:.0f} s)", sep="\n", flush=True)
    return {
        "caption": workload.__doc__,
        "figures": [figure._asdict() for figure in track.figures],
        "seconds": seconds,
        "error": error,
    }


def main() -> int:
    options = parse_arguments()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    track = Track(options.toy, options.peers, options.output.parent.resolve())
    workloads: dict[str, dict[str, Any]] = {}
    results = {
        "format": report.FORMAT,
        "toy": options.toy,
        "date": datetime.date.today().isoformat(),
        "machine": machine.describe(),
        "copy_bytes_per_second": track.copy_speed,
        "versions": track.versions,
        "workloads": workloads,
    }
    try:
        for name in options.only:
            workloads[name] = run(track, name)
            options.output.write_text(json.dumps(results, indent=1) + "\n")
    finally:
        track.stop_workers()

    print(f"\n{report.setting(results)}")
    if not options.toy:
        print(f"\n{report.losses(results)}")
    print(f"\nResults are in {options.output}")
    failed = [name for name, workload in workloads.items() if workload["error"]]
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
