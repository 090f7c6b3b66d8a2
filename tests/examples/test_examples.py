"""The MovieLens and Criteo examples, from start to end."""

import re

import criteo
import criteo_data
import movielens_data
import numpy as np
import pytest

import mxrec
from tests.distributed.launch import launch
from tests.environment import ROOT, newest_only, oldest_and_newest
from tests.examples.scripts import changed_config, run_example, run_examples


def numbers(pattern, text):
    return [float(found.replace(",", "")) for found in re.findall(pattern, text)]


def click_command(path, saved):
    return ["criteo", path, "--config", path.with_name("config.toml"), "--checkpoint", saved]


def clicks(path, saved, *arguments):
    return run_example(*click_command(path, saved), *arguments)


def rows_by_id(folder, table="C20"):
    ids, rows = mxrec.read_table(folder, table)
    return np.sort(ids), rows[np.argsort(ids)]


@pytest.fixture
def click_log(tmp_path):
    """Seven batches to train on, of which the last has one example; and a config beside it."""
    config = changed_config("criteo", tmp_path, batch_size=150)
    config.write_text(config.read_text().replace("200000", "2000"))
    criteo_data.write_synthetic(tmp_path / "clicks.tsv", 1001)
    return tmp_path / "clicks.tsv"


@newest_only
def test_movielens_beats_the_baselines_resumes_and_evicts_by_the_ratings_time(tmp_path):
    config = changed_config("movielens", tmp_path, checkpoint=str(tmp_path))
    printed = run_example("movielens", config)
    mean, biases, model, resumed = numbers(r" (\d\.\d{4})\n", printed)
    assert (round(mean, 3), round(biases, 3)) == (1.066, 0.906)
    assert model == resumed <= 0.905

    train, test = movielens_data.split(movielens_data.load())
    assert numbers(r"read_lookups +([\d,]+)", printed) == [len(test.users)]
    recent = train.users[train.times >= train.times.max() - 5 * 365 * 86_400]
    before, after = numbers(r"\n  size +([\d,]+)", printed)
    assert before == len(np.unique(train.users))
    # A row takes the time of its batch's last rating, so a few more may stay.
    assert 0 <= after - len(np.unique(recent)) <= 10


@newest_only
@pytest.mark.slow
def test_movielens_on_hashed_ids_has_the_error_that_the_readme_gives():
    _, biases, hashed = numbers(r" (\d\.\d{4})\n", run_example("movielens", "--hashed"))
    [told] = numbers(r"\| (\d\.\d+) \|.*--hashed", (ROOT / "README.md").read_text("utf-8"))
    assert hashed > biases and hashed == pytest.approx(told, abs=0.005)


@newest_only
@pytest.mark.slow
def test_criteo_says_that_it_makes_a_file_and_learns_from_it():
    printed = run_example("criteo", "--steps", 40)
    assert "synthetic" in printed
    [auc] = numbers(r"AUC (\S+) on 10,000 held-out", printed)
    assert auc > 0.7


@oldest_and_newest
@pytest.mark.slow
def test_criteo_with_one_table_resumed_equals_criteo_uninterrupted(click_log, tmp_path):
    config = click_log.with_name("config.toml")
    config.write_text(config.read_text().replace("[model.table]", "[mxrec.tables.clicks]"))
    whole = clicks(click_log, tmp_path / "whole")
    clicks(click_log, tmp_path / "halves", "--steps", 3)
    second = clicks(click_log, tmp_path / "halves")
    assert "Resumed from step 3, after 450 examples.\nTrained on 451 examples" in second
    assert second.splitlines()[-1] == whole.splitlines()[-1]
    np.testing.assert_equal(*(rows_by_id(tmp_path / n, "clicks") for n in ("halves", "whole")))


@pytest.mark.slow
@newest_only
def test_criteo_names_a_malformed_line(click_log, tmp_path):
    with click_log.open("a") as file:
        file.write("1\t2\t3\n")
    with pytest.raises(SystemExit, match=r"clicks.tsv, line 1002: expected 40 fields"):
        clicks(click_log, tmp_path / "saved")


def test_auc_is_the_chance_that_a_click_outranks_another_example():
    random = np.random.default_rng(0)
    clicked, others = random.integers(3, 20, 50), random.integers(0, 15, 80)
    histogram = np.array([np.bincount(bins, minlength=20) for bins in (others, clicked)])
    assert criteo.auc(histogram) == pytest.approx(
        np.sign(clicked[:, None] - others).mean() / 2 + 0.5
    )


@newest_only
@pytest.mark.slow
def test_two_ranks_give_what_one_gives(click_log, tmp_path):
    folder = tmp_path / "movielens"
    config = changed_config("movielens", folder, epochs=2, batch_size=8192, checkpoint=str(folder))

    def commands(name):
        return ["movielens", config], click_command(click_log, tmp_path / name)

    one = run_examples(*commands("one"))
    two, silent = launch(2, run_examples, *commands("two")).results()
    assert silent == ""

    scores, counts = r" (\d\.\d{4})\s", r"([\d,]+) examples"
    cells = [rf"\n  (?:size|admitted|evicted|read_\w+)(?: +\S+){{{n}}} +(\S+)" for n in range(3)]
    assert len(numbers(scores, one)) == 5
    for pattern in (scores, counts, *cells):
        expected = numbers(pattern, one)
        assert numbers(pattern, two) == pytest.approx(expected, abs=2e-3)
    (ids, rows), (expected_ids, expected) = (rows_by_id(tmp_path / n) for n in ("two", "one"))
    np.testing.assert_array_equal(ids, expected_ids)
    assert np.abs(rows - expected).mean() < 1e-5
