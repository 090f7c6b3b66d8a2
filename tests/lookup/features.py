"""A model of many features, on mxrec's tables and on stock variables. Rank tests use it too."""

import collections

import numpy as np
import tensorflow.compat.v1 as tf

import mxrec
from tests.driver import assert_close

IDS, WIDTH, ABSENT, PADDING, MAX_NORM = 12, 3, -1, 0, 0.75
DIMS = {"plain": 4, "weighted": 3, "shared": 5, "clipped": 2, "pooled": 1, "idle": 2}
Feature = collections.namedtuple("Feature", "table form combiner weighted", defaults=[None, False])
FEATURES = {
    "a": Feature("plain", "dense"),
    "b": Feature("weighted", "sparse", "sqrtn", True),
    "c": Feature("shared", "ragged"),
    "d": Feature("weighted", "dense"),
    "e": Feature("shared", "ragged", "mean"),
    "f": Feature("clipped", "dense", "sum"),
    "g": Feature("shared", "sparse", "max"),
    "h": Feature("weighted", "ragged", "mean", True),
    "i": Feature("pooled", "sparse", "sum"),
    "j": Feature("idle", "dense"),
}
COMBINERS = {key: each.combiner for key, each in FEATURES.items() if each.combiner}


def first_rows(name):
    return np.float32(np.random.RandomState(len(name)).uniform(-1, 1, (IDS, DIMS[name])))


def batch(seed, size):
    """`[size, WIDTH]` ids for each feature. Those that are not dense have bags of any length."""
    random = np.random.RandomState(seed)
    ids = {key: random.randint(0, IDS, (size, WIDTH)) for key in FEATURES}
    for key, feature in FEATURES.items():
        if feature.form != "dense":
            ids[key][np.arange(WIDTH) >= random.randint(0, WIDTH + 1, (size, 1))] = ABSENT
    return ids


def in_form(form, ids, values):
    if form == "dense":
        return values
    places = tf.where(tf.not_equal(ids, ABSENT))
    shape = tf.shape(ids, out_type=tf.int64)
    values = tf.gather_nd(values, places)
    if form == "sparse":
        return tf.SparseTensor(places, values, shape)
    return tf.RaggedTensor.from_value_rowids(values, places[:, 0], shape[0], validate=False)


def flat(rows):
    return rows.flat_values if isinstance(rows, tf.RaggedTensor) else rows


class _Model:
    """The loss leaves out the table "idle". `power` is a variable behind the weights."""

    def __init__(self):
        self.fed = {key: tf.placeholder(tf.int64, [None, WIDTH]) for key in FEATURES}
        self.power = tf.Variable(0.5, use_resource=True)

    def weights(self, key):
        return tf.exp(self.power * tf.cast(self.fed[key] % 3, tf.float32))

    def feeds(self, ids):
        return {self.fed[key]: values for key, values in ids.items()}

    def loss(self):
        used = [rows for key, rows in self.rows.items() if FEATURES[key].table != "idle"]
        return tf.add_n([tf.nn.l2_loss(rows - n / 8) for n, rows in enumerate(used)])


class Ours(_Model):
    def __init__(self, strategy=lambda name: "MP", order=1, training=True):
        super().__init__()
        self.tables = {
            name: mxrec.get_embedding_table(
                name,
                dim,
                4 * IDS,
                weights=first_rows(name),
                distribution_strategy=strategy(name),
                max_norm=MAX_NORM if name == "clipped" else None,
            )
            for name, dim in DIMS.items()
        }
        self.ids, self.given_weights = {}, {}
        for key, feature in FEATURES.items():
            self.ids[key] = in_form(feature.form, self.fed[key], self.fed[key])
            if feature.weighted:
                self.given_weights[key] = in_form(feature.form, self.fed[key], self.weights(key))
        found = mxrec.embedding_lookup_many(
            {key: self.tables[FEATURES[key].table] for key in list(FEATURES)[::order]},
            self.ids,
            combiners=COMBINERS,
            weights=self.given_weights,
            training=training,
            padding_id=PADDING,
        )
        self.rows = {key: flat(found[key]) for key in FEATURES}


class Stock(_Model):
    def __init__(self):
        super().__init__()
        self.tables = {name: tf.Variable(first_rows(name), use_resource=True) for name in DIMS}
        self.rows = {key: self._look_up(key, each) for key, each in FEATURES.items()}

    def _look_up(self, key, feature):
        ids = self.fed[key]
        kept = tf.cast(ids > PADDING, tf.float32)[..., None]
        rows = tf.gather(self.tables[feature.table], tf.maximum(ids, 0))
        if feature.table == "clipped":
            rows = tf.clip_by_norm(rows, MAX_NORM, axes=[2])
        if feature.combiner is None:
            return flat(in_form(feature.form, ids, rows * kept))
        if feature.combiner == "max":
            return tf.reduce_max(rows - 100 * (1 - kept), 1) * tf.reduce_max(kept, 1)
        weights = kept * self.weights(key)[..., None] if feature.weighted else kept
        divisors = {
            "sum": 1.0,
            "mean": tf.reduce_sum(weights, 1),
            "sqrtn": tf.sqrt(tf.reduce_sum(weights**2, 1) + 1 - tf.reduce_max(kept, 1)),
        }
        return tf.div_no_nan(tf.reduce_sum(rows * weights, 1), divisors[feature.combiner])


def assert_trains_as_stock(sess, **arguments):
    """Each rank trains on its slice of three batches, of which one leaves rank 1 with nothing."""
    rank, ranks = mxrec.get_rank_id(), mxrec.get_rank_size()
    ours, stock = Ours(**arguments), Stock()
    optimizer = mxrec.AdagradOptimizer(0.25, initial_accumulator_value=0.5)
    pairs = optimizer.compute_gradients(ours.loss(), [*mxrec.get_sparse_embedding(), ours.power])
    assert [gradient is None for gradient, _ in pairs].count(True) == 1  # That of "idle".
    train = optimizer.apply_gradients(mxrec.distributed.allreduce_gradients(pairs))
    stock_train = tf.train.AdagradOptimizer(0.25, 0.5).minimize(stock.loss())
    sess.run([mxrec.get_init_hashtable_op(), tf.global_variables_initializer()])
    for seed, size in enumerate([9, 1, 6]):
        whole = batch(seed, size)
        own = {key: ids[rank::ranks] for key, ids in whole.items()}
        expected = sess.run(stock.rows, stock.feeds(own))
        found, _ = sess.run([ours.rows, train], ours.feeds(own))
        sess.run(stock_train, stock.feeds(whole))
        for key in FEATURES:
            assert_close(found[key], expected[key])
    exported = {name: table.export() for name, table in ours.tables.items()}
    exported, expected, powers = sess.run([exported, stock.tables, (ours.power, stock.power)])
    assert_close(*powers)
    for name, (ids, rows) in exported.items():
        assert len(ids) >= IDS // ranks
        assert_close(rows, expected[name][ids])
    return ours, stock


def wide_step(count=26, optimizer=None, **arguments):
    """Tables of differing widths whose rows start at 0, their fed ids, their rows and a step."""
    ids = tf.placeholder(tf.int64, [None])
    tables = {
        n: mxrec.get_embedding_table(f"t{n}", 1 + n % 4, 20_000, 0.0, **arguments)
        for n in range(count)
    }
    rows = mxrec.embedding_lookup_many(tables, dict.fromkeys(tables, ids))
    loss = tf.add_n([(n + 1.0) * tf.reduce_sum(each) for n, each in rows.items()])
    step = tf.train.get_or_create_global_step()
    return tables, ids, rows, (optimizer or mxrec.SGDOptimizer(1.0)).minimize(loss, step)


def our_ops_behind(op):
    """How many of each of mxrec's ops a run of `op` needs."""
    seen, ahead = set(), [op]
    while ahead:
        op = ahead.pop()
        if op not in seen:
            seen.add(op)
            ahead += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return collections.Counter(op.type[5:] for op in seen if op.type.startswith("Mxrec"))
