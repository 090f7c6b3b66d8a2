import re

import pytest

from tests.environment import TENSORFLOW
from tests.examples.scripts import run_example


@pytest.mark.skipif(TENSORFLOW < (2, 0), reason="runs on 2.6.5, which has the ratings")
def test_the_second_day_builds_on_the_first_and_the_export_serves_it(tmp_path, warnings_logged):
    printed = run_example("movielens_estimator", tmp_path)
    first, second, exported = map(float, re.findall(r": (\d\.\d{4})\n", printed))
    # Without its warm start, the second day gives 0.98.
    assert exported == pytest.approx(second, abs=2e-4) and second < 0.95 < first
    assert warnings_logged == []
