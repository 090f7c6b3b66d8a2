"""`read_changes` turns one step's table into another's, from the deltas between them alone."""

import itertools
import shutil

import numpy as np
import pytest

from mxrec.checkpoint import read_changes
from tests.serving.jobs import Job, damage


@pytest.fixture
def job(native_sess, tmp_path):
    job = Job(native_sess, tmp_path)
    for step in (10, 20, 30, 40):
        job.churn()
        job.save(step)
    return job


def test_the_changes_between_any_two_steps(job):
    job.save(50)
    for since, until in itertools.combinations_with_replacement(job.saved, 2):
        keys, values, removed = read_changes(job.folder, "item", since, until)
        assert len({*keys, *removed}) == len(keys) + len(removed) <= 3 * (until - since)
        assert (keys.dtype, values.dtype, removed.dtype) == (np.int64, np.float32, np.int64)
        assert values.shape == (len(keys), 3)
        rows = {key: row for key, row in job.saved[since]["item"].items() if key not in removed}
        np.testing.assert_equal({**rows, **dict(zip(keys, values))}, job.saved[until]["item"])
    newest = read_changes(job.folder, "item", 20)
    shutil.rmtree(job.folder / "mxrec-10")
    shutil.rmtree(job.folder / "mxrec-20")
    np.testing.assert_equal(read_changes(job.folder, "item", 20, 50), newest)


def test_steps_that_no_chain_joins_are_refused(job):
    job.save(50, whole=True)
    damage(job.folder, 20)
    for name, since, until, message in [
        ("item", 40, None, "step 50 is a whole save; read all its rows with read_table"),
        ("item", 25, 40, "goes back to step 20 instead"),
        ("item", 60, None, "earlier of the two"),
        ("item", 30, 20, "until must be an integer from 30"),
        ("item", None, 20, "since must be an integer"),
        ("item", 30, 45, "no complete step 45"),
        ("user", 30, 40, "it is not in step 40"),
        ("item", 10, 40, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_changes(job.folder, name, since, until)
    job.save(30)
    with pytest.raises(ValueError, match="saved again"):
        read_changes(job.folder, "item", 30, 40)
