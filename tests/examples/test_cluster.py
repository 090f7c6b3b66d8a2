"""The launcher of `make demo-cluster`."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import mxrec
from tests.environment import ROOT, TENSORFLOW
from tests.servers.cluster import wait_until

LAUNCHER = [sys.executable, ROOT / "examples/cluster.py"]
# Each task notes its process, and waits for the others. Those that the arguments name then end.
TASK = """
import json, os, pathlib, sys, time
config, folder = json.loads(os.environ["TF_CONFIG"]), pathlib.Path(sys.argv[1])
hosts = [host for job in config["cluster"].values() for host in job]
assert len(set(hosts)) == 4 and all(host.startswith("127.0.0.1:") for host in hosts)
print("is up")
(folder / str(os.getpid())).touch()
while len(list(folder.iterdir())) < 5:
    time.sleep(0.02)
for ending in sys.argv[2:]:
    if ending.startswith(config["task"]["type"]):
        sys.exit(int(ending[-1]))
time.sleep(600)
"""


def is_running(pid):
    try:
        return ") Z" not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@pytest.mark.parametrize(
    "endings, status",
    [(["chief=0", "evaluator=0"], 0), (["worker=3"], 1), ([], -signal.SIGKILL)],
    ids=["done", "a task fails", "the launcher is killed"],
)
def test_no_process_is_left_behind(tmp_path, endings, status):
    command = [*LAUNCHER, "-c", TASK, tmp_path, *endings]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        if not endings:
            wait_until(lambda: len(list(tmp_path.iterdir())) == 5)
            launcher.kill()
        printed, _ = launcher.communicate(timeout=120)
    assert launcher.returncode == status
    assert not endings or "[ps 1] is up" in printed
    wait_until(lambda: not any(is_running(each.name) for each in tmp_path.iterdir()))


@pytest.mark.skipif(TENSORFLOW != (2, 6), reason="runs on 2.6.5, which has Estimators and the data")
def test_the_cluster_trains_evaluates_and_exports_wide_and_deep(tmp_path):
    script = ROOT / "examples/movielens_wide_and_deep.py"
    command = [*LAUNCHER, script, "--model-dir", tmp_path, "--steps", "300"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    (auc,) = re.findall(r"\[evaluator 0\] Test AUC after \d+ steps: (\S+)", done.stdout)
    assert float(auc) > 0.6 and mxrec.latest_step(tmp_path) >= 300
    assert list(tmp_path.glob("export/final/*/saved_model.pb"))
    assert list(tmp_path.glob("mxrec-*/*.0.1.rows.ids.npy"))  # The second server's shard.
