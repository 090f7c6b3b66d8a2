"""An updatable export and a folder of format 2, as the last release left them, still work."""

import shutil
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec import cli
from mxrec.serving import LiveModel
from tests.environment import oldest_and_newest

pytestmark = oldest_and_newest

RELEASED = Path(__file__).parent / "released"
# By step, the rows of the ids 0 to 4, and of 9.
ROWS = {
    0: [7, 0, 0, 0, 0, 0],
    1: [0, 1, 0, 0, 0, 0.5],
    3: [0, 1, 2.5, 3.5, 0, 0],
    4: [0, 1, 2, 3, 4, 0.5],
}
IDS = [0, 1, 2, 3, 4, 9]


def stored(folder, step=None):
    keys, values = mxrec.read_table(folder, "item", step)
    rows = dict(zip(keys.tolist(), values[:, 0].tolist()))
    return [rows.get(key, 0) for key in IDS]


def test_the_folder_resolves_as_it_did():
    assert mxrec.latest_step(RELEASED / "ckpt") == 3
    assert {step: stored(RELEASED / "ckpt", step) for step in ROWS} == ROWS
    assert cli.main(["verify", str(RELEASED / "ckpt")]) == 0


def test_the_export_follows_the_folder_and_the_saves_of_this_release(
    native_sess, tmp_path, warnings_logged
):
    folder = shutil.copytree(RELEASED / "ckpt", tmp_path / "ckpt")
    # TensorFlow takes such a name for a pattern.
    export = shutil.copytree(RELEASED / "export", tmp_path / "hidden=[64,32]" / "1")
    table = mxrec.get_embedding_table("item", 1, 16, storage_dtype="bfloat16")
    saver = mxrec.EmbeddingTableSaver([table])
    with LiveModel(export, folder, None) as model:

        def served():
            return model.step, model.predict(ids=IDS)["rows"][:, 0].tolist()

        assert served() == (1, ROWS[1])
        model.refresh()
        assert served() == (3, ROWS[3])
        saver.load(native_sess, folder)
        native_sess.run(table.upsert([0], [[8.0]]))
        saver.save(native_sess, folder, 5, incremental=True)
        model.refresh()
        assert served() == (5, [8, *ROWS[3][1:]])

        native_sess.run([table.upsert([0], [[9.0]]), tf.Variable(1.0).initializer])
        mxrec.Saver().save(native_sess, folder / "model", 6)
        model.refresh()
        assert served() == (6, [9, *ROWS[3][1:]]) and model.dense_step is None
        assert "takes rows but no dense weights" in warnings_logged[-1]
        with pytest.raises(ValueError, match="export the model again"):
            model.stats()
    assert stored(folder, 4) == ROWS[4]
