"""The benchmark of distant ranks, which needs root."""

import json
import subprocess
import sys

from tests.environment import ROOT


def test_every_message_between_the_hosts_is_delayed(tmp_path):
    options = ["--toy", "--only", "distant-ranks", "--output", tmp_path / "toy.json"]
    subprocess.run(
        [sys.executable, "-m", "benchmarks", *options], cwd=ROOT, check=True, timeout=300
    )
    [workload] = json.loads((tmp_path / "toy.json").read_text())["workloads"].values()
    round_trip = workload["figures"][-1]
    assert round_trip["unit"] == " µs" and min(round_trip["values"]) >= 400
