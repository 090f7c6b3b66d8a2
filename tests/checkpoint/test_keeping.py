"""The choice of the rows that fit, against a plain sort."""

import numpy as np
import pytest

from mxrec.format import keeping


class Rows:
    def __init__(self, columns):
        self.columns, self.count = columns, len(columns["ids"])

    def chunks(self, columns, state_kind=None):
        for start in range(0, self.count, 128):
            yield {name: self.columns[name][start : start + 128] for name in columns}


@pytest.mark.parametrize("few", [3, 10**6])
@pytest.mark.parametrize("spread", [1, 4, 2**32])
def test_the_best_rows_are_kept(monkeypatch, few, spread):
    monkeypatch.setattr(keeping, "_FEW", few)
    random = np.random.RandomState(0)
    ids = np.r_[random.randint(-(2**63), 2**63 - 1, 200), np.arange(-99, 99), -(2**63), 2**63 - 1]
    counts, ticks = random.randint(0, spread, (2, len(ids)))
    rows = Rows({"ids": ids, "counts": np.uint32(counts), "ticks": ticks})
    for policy, ranks in {"lfu": (-counts, -ticks), "lru": (-ticks, -counts)}.items():
        best = [key for *_, key in sorted(zip(*ranks, ids))]
        for most in (0, 1, 170, 399, 400, 401):
            kept = keeping.Kept(rows, most, policy)
            chunks = list(kept.chunks(["ids"]))
            assert all(chunk.keys() == {"ids"} for chunk in chunks)
            found = [key for chunk in chunks for key in chunk["ids"]]
            assert sorted(found) == sorted(best[:most]) and kept.count == len(found)
