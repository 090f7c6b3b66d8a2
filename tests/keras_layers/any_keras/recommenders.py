"""Tests that need `tf_keras`, and so a process of their own: see `test_processes.py`."""

import re
import runpy

from tests.environment import ROOT


def test_two_towers_retrieve_better_than_popularity_and_so_does_their_export(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples" / "movielens_retrieval.py"), run_name="__main__")
    report = capsys.readouterr().out.partition("Share of")[2]
    popular, model, exported = map(float, re.findall(r" (\d\.\d{4})\n", report))
    assert model == exported > popular
