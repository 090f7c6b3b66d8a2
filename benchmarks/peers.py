"""Installs each peer into an environment of its own, and builds mxrec's last release from git."""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks import machine

LAST_RELEASE = "cade282"
RELEASE_VARIABLE = "MXREC_BENCHMARK_RELEASE"  # Tells a worker the folder to import mxrec from.
NAMES = ("tfra", "fbgemm")
# Unbound OpenMP threads can wake on one core and spin against each other.
VARIABLES = {"fbgemm": {"OMP_NUM_THREADS": str(machine.cores()), "OMP_PROC_BIND": "true"}}
VARIABLES["tfra"] = {"TF_USE_LEGACY_KERAS": "1"}
_ROOT = Path(__file__).resolve().parent.parent
DEFAULT_FOLDER = _ROOT / ".venv-peers"


def python(folder: Path, name: str) -> Path:
    return folder.absolute() / name / "bin" / "python"


def release(folder: Path) -> Path:
    return folder.absolute() / f"mxrec-{LAST_RELEASE}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=DEFAULT_FOLDER, help="where to install them")
    parser.add_argument("--python", default=sys.executable, help="a Python 3.11 to install with")
    options = parser.parse_args()
    if not release(options.peers).exists():
        print(f"Building {LAST_RELEASE} into {release(options.peers)}", flush=True)
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target"]
        source = f"git+{_ROOT.as_uri()}@{LAST_RELEASE}"
        subprocess.run([*install, release(options.peers), source], check=True)
    for name in NAMES:
        interpreter = python(options.peers, name)
        requirements = Path(__file__).parent / "requirements" / f"{name}.txt"
        print(f"Installing {name} into {options.peers / name}", flush=True)
        if not interpreter.exists():
            subprocess.run([options.python, "-m", "venv", options.peers / name], check=True)
        if subprocess.run([interpreter, "-m", "pip", "install", "-qr", requirements]).returncode:
            sys.exit(
                f"Could not install {name}. The peers need Python 3.11: if this is another, delete "
                f"{options.peers / name} and pass --python, or run the benchmark with --no-peers."
            )


if __name__ == "__main__":
    main()
