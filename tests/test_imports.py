"""What works without TensorFlow, and what a program that imports it after mxrec can rely on."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec import _api, checkpoint
from tests.checkpoint.jobs import model_after
from tests.checkpoint.test_format import FORMAT_1
from tests.environment import ROOT, newest_only

NEED_NONE = {
    "EmbDistributionStrategy",
    "__version__",
    "latest_step",
    "read_changes",
    "read_table",
    "version",
}


def python(*arguments, status=0, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture
def bare(tmp_path):
    """Runs a Python in which importing TensorFlow fails as if it were not installed."""
    absent = "raise ModuleNotFoundError('No module named tensorflow', name='tensorflow')"
    (tmp_path / "tensorflow.py").write_text(absent)
    return lambda *arguments, **options: python(*arguments, PYTHONPATH=str(tmp_path), **options)


def assert_rows_of_step_6(ids, rows):
    expected = model_after(6).contents()
    assert sorted(ids) == sorted(expected)
    np.testing.assert_allclose(rows, [expected[key] for key in ids], atol=1e-5)


READING = """
import json, sys, mxrec
from mxrec.checkpoint import latest_step
from mxrec.config import settings
from mxrec.config.table_spec import CONFIGURABLE
ids, rows = mxrec.read_table(sys.argv[1], "item")
config, _ = settings.load("configs/single.toml", CONFIGURABLE)
print(json.dumps([latest_step(sys.argv[1]), ids.tolist(), rows.tolist(), config.timeout_secs]))
"""


def test_checkpoints_and_config_files_are_read_without_tensorflow(bare):
    step, ids, rows, timeout_secs = json.loads(bare("-c", READING, FORMAT_1).stdout)
    assert (step, timeout_secs) == (6, 300)
    assert_rows_of_step_6(ids, rows)


def test_the_commands_for_checkpoints_run_without_tensorflow(bare, tmp_path):
    described = json.loads(bare("-m", "mxrec", "inspect", FORMAT_1, "--json").stdout)
    assert [step["step"] for step in described["steps"]] == [2, 4, 6]
    assert bare("-m", "mxrec", "verify", FORMAT_1).stdout == "step 2: ok\nstep 4: ok\nstep 6: ok\n"
    bare("-m", "mxrec", "export", FORMAT_1, "item", tmp_path / "item.npz")
    with np.load(tmp_path / "item.npz") as exported:
        assert_rows_of_step_6(exported["keys"].tolist(), exported["values"])
    copy, ids = tmp_path / "copy", tmp_path / "ids.csv"
    ids.write_text("item\n3\n")
    commands = [
        ["convert", FORMAT_1, copy, "--dim", 2],
        ["erase", copy, "--table", "item", "--ids", ids],
        ["inspect", copy, "--top", 1, "--id", 3],
        ["plan", ids],
    ]
    program = (
        "import json, sys, mxrec.cli as c; sys.exit(any(map(c.main, json.loads(sys.argv[1]))))"
    )
    bare("-c", program, json.dumps([list(map(str, command)) for command in commands]))


REFUSALS = """
import json, sys, mxrec
errors = {}
for statement in sys.argv[1:]:
    try:
        exec(statement)
    except ImportError as error:
        errors[statement] = str(error)
print(json.dumps(errors))
"""


def test_what_needs_tensorflow_says_what_to_install(bare):
    statements = [
        f"mxrec.{name}" for name in mxrec.__all__ if name not in {*NEED_NONE, "distributed"}
    ]
    statements += [f"import mxrec.{name}" for name in ("keras", "estimator")]
    statements += ["from mxrec import *", "from mxrec.checkpoint import Saver"]
    working = [f"mxrec.{name}" for name in NEED_NONE]
    errors = json.loads(bare("-c", REFUSALS, *statements, *working).stdout)
    assert list(errors) == statements
    for error in [*errors.values(), bare("-m", "mxrec", "doctor", status=1).stderr]:
        assert "`pip install tensorflow`" in error and "tensorflow-cpu==2.6.5" in error
        assert "Traceback" not in error


def imported_by(*arguments):
    lines = python("-X", "importtime", *arguments).stderr.splitlines()
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}


def test_an_installed_tensorflow_is_imported_only_when_needed():
    assert imported_by("-m", "mxrec", "--help") & {"argparse", "numpy", "tensorflow"} == {
        "argparse"
    }
    assert imported_by("-c", READING, FORMAT_1) & {"numpy", "tensorflow"} == {"numpy"}


def test_every_public_name_is_listed_and_imports():
    of_api = {name for name in vars(_api) if not name.startswith("_")}
    assert {*of_api, *NEED_NONE, "distributed"} == set(mxrec.__all__)
    for package in (mxrec, checkpoint):
        names = {}
        exec(f"from {package.__name__} import *", names)
        assert set(package.__all__) <= set(names) & set(dir(package))
        assert not hasattr(package, "absent")
    assert checkpoint.Saver is mxrec.Saver and issubclass(mxrec.Saver, tf.train.Saver)


IMPORTING = """
import sys, mxrec, tensorflow.compat.v1 as tf
mxrec.init()
with tf.Graph().as_default() as graph:
    tf.train.import_meta_graph(sys.argv[1])
    (rows,), (pooled,) = map(tf.get_collection, ["rows", "pooled"])
    print(tf.gradients(pooled, rows)[0] is not None, *tf.get_collection(sys.argv[2]))
"""


def test_a_graph_with_tables_imports_once_mxrec_is_started(native_sess, tmp_path):
    table = mxrec.get_embedding_table("item", 2, 10)
    bags = tf.RaggedTensor.from_row_splits([1, 2, 3], [0, 2, 3]).to_sparse()
    weights = tf.SparseTensor(bags.indices, [1.0, 2.0, 3.0], bags.dense_shape)
    tf.add_to_collection("pooled", mxrec.embedding_lookup_sparse(table, bags, weights))
    (expand,) = [op for op in native_sess.graph.get_operations() if op.type == "MxrecExpandUnique"]
    tf.add_to_collection("rows", expand.inputs[0])
    tf.train.export_meta_graph(str(tmp_path / "model.meta"))
    done = python("-c", IMPORTING, tmp_path / "model.meta", mxrec.EMBEDDING_TABLE_COLLECTION)
    assert done.stdout.split() == ["True", "item"]


EXITING = """
import atexit, sys, time, mxrec

@atexit.register
def save_at_exit():
    mxrec.EmbeddingTableSaver([table]).save(None, sys.argv[1], 1, wait=False)
    full = inner_of(mxrec.get_embedding_table("full", 1, 1, on_full="default"))
    look_up_tables({full: Request(tf.constant([1, 2], tf.int64), True)}, {full: lambda *_: None})

from mxrec.checkpoint.save import saving  # An inner module may be first to import TensorFlow.
import tensorflow as tf
from mxrec.backends.interface import Request
from mxrec.embedding.table.sets import look_up_tables
from mxrec.embedding.table.table import inner_of
publish = saving.writing.publish
saving.writing.publish = lambda *arguments: time.sleep(0.5) or publish(*arguments)
mxrec.init()
table = mxrec.get_embedding_table("item", 1, 1, weights=[[3.0]])
"""


@pytest.mark.slow
@newest_only
def test_an_exit_handler_from_before_tensorflow_gets_its_save_and_its_warnings(tmp_path):
    done = python("-c", EXITING, tmp_path)
    np.testing.assert_array_equal(mxrec.read_table(tmp_path, "item")[1], [[3.0]])
    assert 'mxrec WARNING: table "full": it is full' in done.stderr
