"""A job whose rows are known: it writes chosen values, and keeps a dictionary of the same."""

import numpy as np
import tensorflow.compat.v1 as tf

import mxrec

DEFAULT = 0.1  # Which bfloat16 cannot hold.
PADDING = -1


class Job:
    """Tables by name and dimension, with their rows at each saved step in `saved`."""

    def __init__(self, sess, folder, dims=None, capacity=4096, max_to_keep=None):
        self.sess, self.folder, self.dims = sess, folder, dims or {"item": 3}
        self.ids = tf.placeholder(tf.int64, [None])
        self._values = tf.placeholder(tf.float32, [None, None])
        self.tables = {
            name: mxrec.get_embedding_table(name, dim, capacity, default_value=DEFAULT)
            for name, dim in self.dims.items()
        }
        self._puts = {n: t.upsert(self.ids, self._values) for n, t in self.tables.items()}
        self._removals = {name: table.remove(self.ids) for name, table in self.tables.items()}
        self.outputs = {
            name: mxrec.embedding_lookup(table, self.ids, padding_id=PADDING, training=False)
            for name, table in self.tables.items()
        }
        self.saver = mxrec.EmbeddingTableSaver(list(self.tables.values()), max_to_keep=max_to_keep)
        sess.run(mxrec.get_init_hashtable_op())
        self.rows, self.saved = {name: {} for name in self.dims}, {}
        self.random, self.seen = np.random.RandomState(0), {PADDING, 0}

    def put(self, ids, value=None):
        ids = np.int64(ids)
        for name, dim in self.dims.items():
            shape = len(ids), dim
            rows = np.float32(self.random.randn(*shape) if value is None else np.full(shape, value))
            self.sess.run(self._puts[name], {self.ids: ids, self._values: rows})
            self.rows[name].update(zip(ids.tolist(), rows))
        self.seen.update(ids.tolist())

    def remove(self, ids):
        ids = np.int64(ids)
        self.sess.run(self._removals, {self.ids: ids})
        for rows in self.rows.values():
            for key in ids.tolist():
                rows.pop(key, None)

    def churn(self, count=20, among=60):
        self.remove(self.random.choice(among, count // 2, replace=False))
        self.put(self.random.choice(among, count, replace=False))

    def save(self, step, whole=False):
        self.saver.save(self.sess, self.folder, step, incremental=not whole)
        self.saved[step] = {name: dict(rows) for name, rows in self.rows.items()}

    def load(self, step):
        self.saver.load(self.sess, self.folder, step)
        self.rows = {name: dict(rows) for name, rows in self.saved[step].items()}

    def export(self, path, **options):
        mxrec.export_saved_model(self.sess, path, {"ids": self.ids}, self.outputs, **options)
        return path

    def asked(self):
        return np.int64(sorted(self.seen))

    def expected(self, step=None):
        """What a model of that step, or of the present, gives for `asked`."""
        tables = self.rows if step is None else self.saved[step]
        return {
            name: np.float32(
                [
                    np.zeros(dim) if key == PADDING else tables[name].get(key, [DEFAULT] * dim)
                    for key in self.asked().tolist()
                ]
            )
            for name, dim in self.dims.items()
        }

    def assert_served(self, predict, step=None):
        answer = predict(ids=self.asked())
        for name, rows in self.expected(step).items():
            np.testing.assert_array_equal(answer[name], rows)


class Ranker:
    """A model of a table and dense weights, whose trainer's own outputs are the oracle."""

    IDS = np.arange(-2, 30)

    def __init__(self, sess, width=5, use_resource=True, **of_saver):
        self.sess, self.ids = sess, tf.placeholder(tf.int64, [None])
        self.table = mxrec.get_embedding_table("item", 4, 64, 0.25)
        random = np.random.RandomState(0)
        self.first, self.second = (
            tf.Variable(np.float32(random.randn(*shape)), name=name, use_resource=use_resource)
            for name, shape in [("first", (4, width)), ("second", (width,))]
        )

        def score(training):
            rows = mxrec.embedding_lookup(self.table, self.ids, training=training)
            return tf.reduce_sum(tf.tanh(tf.matmul(rows, self.first)) * self.second, 1)

        loss = tf.reduce_mean(tf.square(score(True) - tf.cast(self.ids % 3, tf.float32)))
        self._step, self.score = mxrec.AdagradOptimizer(0.1).minimize(loss), score(False)
        self.saver, self._random = mxrec.Saver(**of_saver), random
        sess.run([tf.global_variables_initializer(), mxrec.get_init_hashtable_op()])
        self.saved = {}

    def train(self):
        self.sess.run(self._step, {self.ids: self._random.randint(0, 30, 8)})
        return self.sess.run(self.score, {self.ids: self.IDS})

    def save(self, folder, step):
        """Trains first."""
        self.saved[step] = self.train()
        return self.saver.save(self.sess, f"{folder}/model", step, write_meta_graph=False)

    def export(self, path):
        outputs = {"score": self.score}
        mxrec.export_saved_model(self.sess, path, {"ids": self.ids}, outputs, updatable=True)
        return path

    def is_served(self, predict, step):
        return np.allclose(predict(ids=self.IDS)["score"], self.saved[step], 1e-6, 1e-6)


def actions_of(model):
    """A list that receives the action of each request that writes to a `LiveModel`."""
    follower = model._versions.current.follower
    actions, call = [], follower._call

    def noting(name, request):
        actions.extend(np.frombuffer(request[:8], np.int64).tolist())
        return call(name, request)

    follower._call = noting
    return actions


def flip_bit(file, at=-1):
    """A second call mends the file."""
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def damage(folder, step, pattern="*.rows.values.npy"):
    """Flips a bit in the last such file of a step. A second call mends it."""
    flip_bit(sorted((folder / f"mxrec-{step}").glob(pattern))[-1])
