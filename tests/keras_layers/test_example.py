"""The Keras examples, from start to end."""

import re
import runpy

import pytest
import tensorflow as tf

import mxrec
from tests.environment import ROOT, newest_only

pytestmark = [newest_only, pytest.mark.slow]


@pytest.fixture
def printed_by(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        script = str(ROOT / "examples" / f"{name}.py")
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr("sys.argv", [script, *arguments])
        mxrec.shutdown()
        runpy.run_path(script, run_name="__main__")
        return capsys.readouterr().out

    return run


def test_movielens_beats_the_baselines_and_so_does_its_export(printed_by):
    report = printed_by("movielens_keras").partition("Test RMSE")[2]
    _, biases, model, exported = map(float, re.findall(r" (\d\.\d{4})\n", report))
    assert model == exported < min(biases, 0.9)


def test_the_next_film_beats_the_most_popular_and_a_new_one_is_served(printed_by):
    try:
        report = printed_by("movielens_next_film", "2").partition("Share of")[2]
    finally:
        tf.random.set_seed(None)
    popular, model = map(float, re.findall(r" (\d\.\d{4})\n", report))
    assert model > 1.5 * popular > 0.015
    after, before = map(int, re.findall(r"for (\d+)%", report))
    assert before == 0 < after
