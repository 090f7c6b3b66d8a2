"""The guide to operating a table, whose Python and shell examples run in order."""

import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.environment import HAS_KERAS_3, ROOT

GUIDE = (ROOT / "docs/operating.md").read_text(encoding="utf-8")
ERASED = 7_000_000_041
# The words by which a front end's examples are known, and whether this TensorFlow has it.
FRONT_ENDS = {
    "session": ("session", True),
    "estimator": ("estimator", hasattr(tf, "estimator")),
    "keras": (r"keras|model\.get_layer", HAS_KERAS_3),
}


def shell(script):
    """For the folders of every front end, as the guide names only those of sessions."""
    command = f'mxrec() {{ {shlex.quote(sys.executable)} -m mxrec "$@"; }}\n'
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    script = command + script.replace("session/*", "*/[0-9]")
    subprocess.run(["bash", "-ec", script], env=environment, check=True, timeout=600)


@pytest.mark.slow
def test_the_job_goes_through_its_days(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lacking = [words for words, is_there in FRONT_ENDS.values() if not is_there]
    names = {"__name__": "__main__"}
    try:
        for language, example in re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", GUIDE):
            if language == "sh":
                shell(example)
            elif not any(re.search(words, example) for words in lacking):
                exec(compile(example, "operating.md", "exec"), names)
    finally:
        mxrec.shutdown()

    users = [names["purchases"](day)[0]["user"] for day in (1, 2, 3)]
    ids, counts = np.unique(users, return_counts=True)
    assert ERASED in ids[counts >= 2]
    for front_end in (name for name, (_, is_there) in FRONT_ENDS.items() if is_there):
        batches = 4 if front_end == "keras" else 1
        assert mxrec.latest_step(f"{front_end}/4") == 4 * batches
        stored = set(mxrec.read_table(f"{front_end}/3", "user")[0])
        assert stored == set(ids[counts >= 2]) - {ERASED}
        sizes = [len(mxrec.read_table(f"{front_end}/4", name)[0]) for name in ("user", "shop")]
        assert sizes == [100, 30]
    assert len(mxrec.read_table("smaller", "user")[0]) == 100
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "sample.npz"]
    assert [path for path in files if np.int64(ERASED).tobytes() in path.read_bytes()] == []


def test_a_session_whose_new_feature_has_dense_weights_takes_what_still_fits(start, tmp_path):
    start()

    def model(*names):
        tables = [mxrec.get_embedding_table(name, 1, 4, 1.0) for name in names]
        loss = sum(
            tf.get_variable(f"{table.name}_scale", initializer=1.0)
            * mxrec.embedding_lookup(table, 7)
            for table in tables
        )
        return tables, tf.train.MomentumOptimizer(0.25, 0.5).minimize(loss)

    with tf.Graph().as_default(), tf.Session() as sess:
        _, train = model("user")
        sess.run([tf.global_variables_initializer(), mxrec.get_init_hashtable_op()])
        sess.run(train)
        prefix = mxrec.Saver().save(sess, tmp_path / "model")
    with tf.Graph().as_default(), tf.Session() as sess:
        tables, train = model("user", "shop")
        sess.run(tf.global_variables_initializer())
        old = [variable for variable in tf.global_variables() if "shop" not in variable.name]
        saver = mxrec.Saver(old, emb_tables=mxrec.get_existing_tables(), missing="empty")
        saver.restore(sess, prefix)
        sess.run(train)
        rows = [sess.run(table.export())[1].item() for table in tables]
    assert rows == [0.75 - 0.25 * (0.5 + 0.75), 0.75]
