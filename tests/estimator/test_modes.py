"""Every mode of an Estimator with tables gives what the same model on stock variables gives."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.checkpoint.jobs import base_step
from tests.driver import assert_close
from tests.estimator import models
from tests.estimator.models import ALL, examples, inputs, make, receiver, scores
from tests.serving import stock as served

DAY_1, DAY_2 = inputs(*examples(1)), inputs(*(column[12:] for column in examples(2)))
EVERY_TWO = {"save_checkpoints_steps": 2, "keep_checkpoint_max": 3}
TWO_TABLES = {"tables": ["item", "user"]}


def both(folder, **arguments):
    return make(folder / "ours", **arguments), make(folder / "stock", stock=True, **arguments)


def exported_scores(path):
    return served.by_session(os.fsdecode(path), {"id": ALL})["score"]


def test_training_resuming_and_reading_any_checkpoint(runtime, tmp_path, warnings_logged):
    ours = make(tmp_path / "ours", config=EVERY_TWO, full_every=3)
    stock = make(tmp_path / "stock", stock=True, config=EVERY_TWO)
    for estimator in (ours, stock):
        estimator.train(DAY_1).train(DAY_2)
    assert base_step(tmp_path / "ours", 9) == 8
    for step in (8, 9):
        paths = [{"checkpoint_path": f"{e.model_dir}/model.ckpt-{step}"} for e in (ours, stock)]
        expected = scores(stock, **paths[1])
        assert_close(scores(ours, **paths[0]), expected)
        export = ours.export_saved_model(str(tmp_path / "exports"), receiver, **paths[0])
        assert_close(exported_scores(export), expected)
    results, wanted = ours.evaluate(DAY_1), stock.evaluate(DAY_1)
    assert_close([results[key] for key in wanted], list(wanted.values()))
    kept = [sorted(p.name for p in Path(e.model_dir).glob("*.index")) for e in (ours, stock)]
    assert kept[0] == kept[1] and len(kept[0]) == 3
    assert sorted(path.name for path in (tmp_path / "ours").glob("mxrec-*")) == [
        f"mxrec-{step}" for step in (6, 8, 9)
    ]
    assert warnings_logged == []


def test_train_and_evaluate_with_exporters_serves_without_mxrec(start, tmp_path):
    start()
    outcomes = []
    for estimator in both(
        tmp_path,
        config={"save_checkpoints_steps": 3},
        params={"scaffold": lambda: tf.train.Scaffold(saver=tf.train.Saver())},
    ):
        exporters = [
            tf.estimator.LatestExporter("latest", receiver, exports_to_keep=1, as_text=True),
            tf.estimator.FinalExporter("final", receiver, assets_extra={"note": __file__}),
        ]
        outcomes.append(
            tf.estimator.train_and_evaluate(
                estimator,
                tf.estimator.TrainSpec(DAY_1, max_steps=6),
                tf.estimator.EvalSpec(DAY_2, None, exporters=exporters, throttle_secs=0),
            )
        )
    (results, paths), (wanted, stock_paths) = outcomes
    assert_close(results["error"], wanted["error"])
    paths = [Path(os.fsdecode(path)) for path in paths]
    assert [len(list(path.parent.iterdir())) for path in paths] == [1, 1]
    assert (paths[1] / "assets.extra" / "note").exists()
    for answers in served.serve([served.Request(path, {"id": ALL}) for path in paths]):
        for answer in answers:
            assert_close(answer["score"], exported_scores(stock_paths[1]))


@pytest.fixture(scope="module")
def yesterday(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yesterday")
    mxrec.init()
    try:
        return [estimator.train(DAY_1) for estimator in both(folder, params=TWO_TABLES)]
    finally:
        mxrec.shutdown()


@pytest.mark.parametrize(
    "tables, settings",
    [
        (["item", "user"], {}),
        (["item", "user"], {"vars_to_warm_start": [".*"]}),  # With optimizer state and step.
        (["item", "user", "new"], {"vars_to_warm_start": "tower/.*|weights"}),
        (["item", "user"], {"vars_to_warm_start": ["item[^/]", "tower/user"]}),
        (["film", "user"], {"var_name_to_prev_var_name": {"film": "item"}}),
        (["item", "user"], {"vars_to_warm_start": "weights"}),
        (["item", "user"], "an export"),
    ],
    ids=str,
)
def test_warm_starts(yesterday, start, tmp_path, warnings_logged, tables, settings):
    start()
    outcomes = []
    for stock, earlier in enumerate(yesterday):
        if settings == "an export":
            source = earlier.export_saved_model(str(tmp_path / f"export{stock}"), receiver)
        else:
            source = tf.estimator.WarmStartSettings(earlier.model_dir, **settings)
        today = make(
            tmp_path / str(stock), stock, params={"tables": tables}, warm_start_from=source
        )
        today.train(DAY_2, steps=2)
        if not settings:  # The second call resumes, and must not start from yesterday again.
            today.train(DAY_2)
        outcomes.append(scores(today))
    assert_close(*outcomes)
    assert warnings_logged == []


def test_a_new_table_is_refused_until_it_may_start_empty(yesterday, start, tmp_path):
    start()
    ours, stock = yesterday
    changed = {"params": {"tables": ["film", "user", "new"]}, "warm_start_from": ours.model_dir}
    with pytest.raises(ValueError, match='"film": it is not in step 6.*missing="empty".*rename'):
        scores(make(tmp_path / "refused", **changed))
    today = make(tmp_path / "today", missing="empty", rename={"film": "item"}, **changed)
    offset = 3 * models.FIRST * stock.get_variable_value("weights").sum()
    assert_close(scores(today), np.add(scores(stock), offset))
    export = today.export_saved_model(str(tmp_path / "exports"), receiver)
    assert_close(exported_scores(export), np.add(scores(stock), offset))


def test_a_scaffold_may_have_its_own_saver_and_write_rows(yesterday, start, tmp_path):
    start()

    def scaffold():
        write = mxrec.get_existing_tables()[0].upsert([0], [[2.0, 0.0]])
        saver = mxrec.Saver(rename={"film": "item"})
        return tf.train.Scaffold(init_fn=lambda _, sess: sess.run(write), saver=saver)

    params = {"tables": ["film", "user"], "scaffold": scaffold}
    renamed = make(yesterday[0].model_dir, params=params)
    export = renamed.export_saved_model(str(tmp_path / "exports"), receiver)
    assert_close(exported_scores(export), scores(yesterday[1]))
    assert_close(scores(make(tmp_path / "new", params=params))[:2], [2.5, 0.75])
    with pytest.raises(ValueError, match="its own mxrec.Saver, so give missing to that"):
        scores(make(tmp_path / "new", params=params, missing="empty"))
    untrained = make(tmp_path / "new", params=params, warm_start_from=export)
    with pytest.raises(ValueError, match="call train first"):
        untrained.export_saved_model(str(tmp_path / "exports"), receiver)


def test_a_stock_estimator_has_its_rows_in_every_mode(runtime, tmp_path, warnings_logged):
    outcomes = []
    for stock in (False, True):
        folder, kind = tmp_path / str(stock), tf.estimator.Estimator
        first = make(folder / "1", stock, kind=kind).train(DAY_2, steps=1).train(DAY_2)
        second = make(folder / "2", stock, kind=kind, warm_start_from=first.model_dir)
        second = tf.estimator.add_metrics(second.train(DAY_1, steps=1), lambda: {})
        export = second.export_saved_model(str(folder / "exports"), receiver)
        loss = first.evaluate(DAY_1)["loss"]
        outcomes.append([*scores(second), *exported_scores(export), loss])
    assert_close(*outcomes)
    assert warnings_logged == []


def test_lookups_are_read_only_outside_training(start, tmp_path):
    def model_fn(features, mode):
        rows = mxrec.embedding_lookup(mxrec.get_embedding_table("item", 1, 4, 5.0), features["id"])
        return tf.estimator.EstimatorSpec(mode, {"score": rows[:, 0]}, tf.reduce_sum(rows))

    start()
    estimator = tf.estimator.Estimator(model_fn, str(tmp_path))
    assert scores(estimator) == [0] * len(ALL) and estimator.evaluate(inputs(ALL))["loss"] == 0


def test_a_stock_warm_start_goes_with_the_hook(yesterday, start, tmp_path):
    start()
    hooks, outcomes = [mxrec.CheckpointHook(tmp_path / "0")], []
    for stock, earlier in enumerate(yesterday):
        today = make(
            tmp_path / str(stock),
            stock,
            kind=tf.estimator.Estimator,
            warm_start_from=earlier.model_dir,
        )
        outcomes.append(scores(today.train(DAY_2, [] if stock else hooks)))
    assert_close(*outcomes)


def test_the_hook_reads_the_checkpoint_that_was_asked_for_and_ours_takes_over(start, tmp_path):
    start()
    stock = make(tmp_path / "stock", stock=True, config=EVERY_TWO).train(DAY_1)
    folder = tmp_path / "hooked"
    config, hooks = (
        tf.estimator.RunConfig(**EVERY_TWO),
        [mxrec.CheckpointHook(folder, save_steps=2)],
    )
    hooked = tf.estimator.Estimator(models.model_fn, str(folder), config, {}).train(DAY_1, hooks)
    assert_close(
        scores(hooked, hooks=hooks, checkpoint_path=f"{folder}/model.ckpt-4"),
        scores(stock, checkpoint_path=f"{stock.model_dir}/model.ckpt-4"),
    )
    assert_close(scores(make(folder).train(DAY_2)), scores(stock.train(DAY_2)))


class SigtermAtStep3(tf.train.SessionRunHook):
    def after_run(self, run_context, run_values):
        if run_context.session.run(tf.train.get_global_step()) == 3:
            os.kill(os.getpid(), signal.SIGTERM)


def test_the_mixin_takes_over_a_saver_hook_of_its_base_and_saves_on_sigterm(start, tmp_path):
    """Ascend's NPUEstimator wraps the model_fn, and adds a saver hook with a saver of its own."""
    start()

    class Wrapping(tf.estimator.Estimator):
        def __init__(self, model_fn, model_dir):
            def wrapped(features, labels, mode):
                spec = model_fn(features, labels, mode, {})
                hook = tf.train.CheckpointSaverHook(model_dir, 600, saver=tf.train.Saver())
                return spec._replace(training_hooks=[hook])

            super().__init__(wrapped, model_dir)

    class Mixed(mxrec.estimator.WithTables, Wrapping):
        pass

    ours = Mixed(models.model_fn, str(tmp_path / "ours"), save_on_sigterm=True)
    ours.train(DAY_1, hooks=[SigtermAtStep3()])
    assert mxrec.latest_step(ours.latest_checkpoint()) == 3
    assert_close(scores(ours), scores(make(tmp_path / "stock", stock=True).train(DAY_1, steps=3)))


def test_what_cannot_work_is_refused(yesterday, start, tmp_path, monkeypatch):
    start()
    with pytest.raises(ValueError, match="model_dir must be a folder on a local or mounted"):
        make("hdfs://run")
    with pytest.raises(ValueError, match="full_every must be"):
        make(tmp_path, full_every=0)
    unsaved = {"save_checkpoints_steps": None, "save_checkpoints_secs": None}
    with pytest.raises(ValueError, match="save_on_sigterm needs checkpoints"):
        make(tmp_path, config=unsaved, save_on_sigterm=True).train(DAY_1)
    with pytest.raises(ValueError, match="PREDICT alone"):
        yesterday[0].export_saved_model(str(tmp_path), receiver, experimental_mode="eval")
    vocabulary = {"item": tf.estimator.VocabInfo("new", 1, 0, "old")}
    settings = tf.estimator.WarmStartSettings(yesterday[0].model_dir, ".*", vocabulary)
    with pytest.raises(ValueError, match='"item": it is keyed by raw ids'):
        make(tmp_path, warm_start_from=settings).train(DAY_1)
    stock = make(tmp_path / "stock", kind=tf.estimator.Estimator)
    with pytest.raises(ValueError, match='"item": InMemoryEvaluatorHook'):
        stock.train(DAY_1, [tf.estimator.experimental.InMemoryEvaluatorHook(stock, DAY_2)])
    hosts = '{"chief": ["127.0.0.1:1"], "worker": ["127.0.0.1:2"]}'
    task = '{"type": "chief", "index": 0}'
    monkeypatch.setenv("TF_CONFIG", f'{{"cluster": {hosts}, "task": {task}}}')
    with pytest.raises(ValueError, match="each would have tables of its own"):
        make(tmp_path)
