"""What needs a process of its own: resuming in one, and being killed. This file is its script."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import mxrec
from tests.checkpoint import crashes, jobs
from tests.environment import ROOT, oldest_and_newest

pytestmark = oldest_and_newest

KINDS = {"whole": False, "deltas": True}
TABLE = {**jobs.CHURN, "size": 24, "on_full": "lru", "admission_capacity": 9}


def go_on(job):
    return job.train(7, 8, 9), job.evict(), job.train(10, 11), job.bits(), job.counters()


def main(root):
    mxrec.init()
    results = {}
    for kind in KINDS:
        with jobs.job(**TABLE) as job:
            job.load(root / kind)
            results[kind] = go_on(job)
    results["kills"] = crashes.kill_saves(root / "kills", 5)
    (root / "results").write_bytes(pickle.dumps(results))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Those of the new process, and under "steady" those of a run that never saved."""
    root = tmp_path_factory.mktemp("process")
    mxrec.init()
    try:
        with jobs.job(**TABLE) as steady:
            for step in (2, 4, 6):
                steady.train(step - 1, step)
                steady.evict()
            expected = go_on(steady)
        for kind, incremental in KINDS.items():
            with jobs.job(**TABLE) as job:
                for step in (2, 4, 6):
                    job.train(step - 1, step)
                    job.save(root / kind, step, incremental=incremental)
    finally:
        mxrec.shutdown()
    assert jobs.base_step(root / "deltas", 6) == 4
    command = [sys.executable, "-m", __name__, str(root)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=240)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return {**pickle.loads((root / "results").read_bytes()), "steady": expected}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_new_process_goes_on_bit_for_bit(results, kind):
    assert results[kind] == results["steady"]


@pytest.mark.parametrize("kind", crashes.SAVES)
def test_kills_at_seeded_points_leave_the_old_step_or_the_new(results, kind):
    assert {outcome for saved, outcome in results["kills"] if saved == kind} == {"old", "new"}


if __name__ == "__main__":
    main(Path(sys.argv[1]))
