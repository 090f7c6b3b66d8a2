import numpy as np

from benchmarks import growth
from tests.environment import newest_only


@newest_only
def test_the_growth_benchmark_runs_at_toy_size(start, tmp_path):
    start()
    found = growth.run(tmp_path, toy=True)
    assert len(found) == 9 and np.isfinite([figure.values for figure in found]).all()
