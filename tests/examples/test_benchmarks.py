import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import __main__ as driver
from benchmarks import contenders, inputs, oracle, report, soak
from benchmarks.case import Case
from benchmarks.figures import Figure, interval
from benchmarks.workloads import WORKLOADS
from tests.distributed.launch import ENVIRONMENT
from tests.environment import ROOT, newest_only

pytestmark = newest_only


def toy_results(names, folder):
    options = ["--toy", "--output", folder / "toy.json", "--only", ",".join(names)]
    command = [sys.executable, "-m", "benchmarks", *options]
    subprocess.run(command, cwd=ROOT, env={**os.environ, **ENVIRONMENT}, check=True, timeout=600)
    results = report.merge([folder / "toy.json"])
    assert list(results["workloads"]) == names
    for workload in results["workloads"].values():
        assert workload["figures"]
        assert all(np.isfinite(figure["values"]).all() for figure in workload["figures"])
    return results


@pytest.mark.services
def test_the_workload_of_object_storage_runs_at_toy_size(tmp_path):
    toy_results(["object-storage"], tmp_path)


@pytest.mark.slow
def test_every_workload_runs_at_toy_size_and_fills_the_page(tmp_path):
    elsewhere = "object-storage", "distant-ranks"  # The cluster's tests run the second.
    results = toy_results([name for name in WORKLOADS if name not in elsewhere], tmp_path)
    page = tmp_path / "benchmarks.md"
    shutil.copy(ROOT / "docs" / "benchmarks.md", page)
    method = page.read_text(encoding="utf-8").partition(report.END)[2]
    report.rewrite(page, results)
    figures, _, rest = page.read_text(encoding="utf-8").partition(report.END)
    assert rest == method
    assert "| reference, dim 16 " in figures
    assert json.loads(page.with_suffix(".json").read_text()) == results
    assert "reference, dim 16: stock TensorFlow" in page.with_suffix(".svg").read_text("utf-8")


def test_a_workload_from_an_earlier_run_keeps_that_runs_setting(tmp_path):
    def run(simd, names):
        figures = [Figure("dim 16", "step", [9], " ms", at_most=1)._asdict()]
        results = json.loads((ROOT / "docs" / "benchmarks.json").read_text())
        results["versions"] = {"mxrec": simd}
        results["workloads"] = {n: {"caption": "", "figures": figures, "error": ""} for n in names}
        (tmp_path / simd).write_text(json.dumps(results))
        return tmp_path / simd

    merged = report.merge([run("avx2", "ab"), run("avx512", "b")])
    assert "avx2" in merged["workloads"]["a"]["setting"]
    page = report.markdown(merged, "chart")
    assert "avx512" in page and "| a†, dim 16" in page and "| b, dim 16" in page


def test_a_failing_workload_keeps_the_others_results_and_fails_the_run(tmp_path, monkeypatch):
    workloads = {"bad": lambda track: 1 / 0, "good": lambda track: track.record("x", [1, 2], "")}
    monkeypatch.setattr(driver, "WORKLOADS", workloads)
    monkeypatch.setattr(sys, "argv", ["", "--toy", "--output", str(tmp_path / "out.json")])
    assert driver.main() == 1
    results = json.loads((tmp_path / "out.json").read_text())["workloads"]
    assert "ZeroDivisionError" in results["bad"]["error"]
    assert results["good"]["figures"][0]["values"] == [1, 2]


def test_the_check_refuses_a_contender_that_does_other_arithmetic():
    case = Case("stock", batch=64, keys=5000, bags="ragged", rule="adagrad")
    contender = contenders.find(case)(case)
    samples = [contender.step(contender.prepare(batch)) for batch in oracle.trial(case, 0)]
    contender.close()
    oracle.check(case, 0, samples)
    for other in (None, "adam", "row-wise adagrad"):
        with pytest.raises(AssertionError, match="wrong after 2 updates"):
            oracle.check(case.but(rule=other), 0, samples)


def test_steps_draw_fresh_ids_with_the_stated_share_of_new_ones():
    case = Case(new_share=0.1)
    batches = inputs.batches(case)
    first, second = (np.unique(next(batches).numbers) for _ in range(2))
    weights = np.arange(1.0, case.keys + 1) ** -1.05
    expected = np.sum(1 - (1 - weights / weights.sum()) ** (4096 * 26))
    assert len(first) == pytest.approx(expected, rel=0.02)
    assert np.mean(second >= case.filled) == pytest.approx(0.1, abs=0.001)
    assert np.intersect1d(first, second).max() < case.filled
    assert len(np.intersect1d(first, second)) < len(first) / 2


def test_the_interval_holds_the_true_median_95_times_in_100():
    samples = np.random.default_rng(0).lognormal(size=(2000, 30))
    held = np.mean([low < 1 < high for low, high in map(interval, samples)])
    assert 0.94 < held < 0.975


def test_a_target_is_judged_by_the_median():
    assert Figure("", "", [1, 4, 9], "×", at_least=5).missed
    assert not Figure("", "", [1, 5, 9], "×", at_least=5).missed
    assert Figure("", "", [1, 4, 9], "×", at_most=3).missed
    assert not Figure("", "", [1, 4, 9], "×", at_most=4).missed


@pytest.mark.parametrize("part", soak.PARTS)
def test_the_soak_passes_at_toy_size(start, graph, tmp_path, part):
    start()
    assert part(soak.TOY, tmp_path)
