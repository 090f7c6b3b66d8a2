"""`top_k`, `sample` and `count=False` on two parameter servers."""

import collections

import numpy as np

import mxrec
from tests.driver import Driver
from tests.retrieval.cases import assert_drawn_by, assert_same, best, small_numbers


def test_they_cover_every_server(view):
    with view.graph(), view.session() as sess:
        driver = Driver(sess, 2, 200, mxrec.SGDOptimizer(1.0), initializer=0.0)
        sess.run(mxrec.get_init_hashtable_op())
        drawn, queries = driver.table.sample(4000, seed=1), small_numbers(0, 3, 2)
        assert sess.run(drawn)[0].size == 0
        counted, ids = np.int64(np.random.RandomState(0).rand(90) ** 2 * 40) - 9, np.arange(-20, 50)
        driver.lookup(counted)
        driver.step(ids, small_numbers(1, len(ids), 2), count=False)
        rows = {key: -row for key, row in zip(ids, small_numbers(1, len(ids), 2)) if key in counted}
        driver.assert_holds(rows)
        assert_drawn_by(collections.Counter(counted), 0.75, *sess.run(drawn))
        found = sess.run(mxrec.top_k(driver.table, queries, 30, [1, 2]))
        assert_same(found, best(rows, queries, 30, [[1, 2]] * 3))
