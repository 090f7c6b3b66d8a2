"""The Estimator that has options for tables and runs on several ranks, and the same as a mixin."""

from __future__ import annotations

import os
import time
from typing import Any, Callable, Mapping, Sequence

import tensorflow.compat.v1 as tf

from mxrec._api import Saver, session_config
from mxrec.checkpoint.dense.variables import check_prefix
from mxrec.checkpoint.manager import CheckpointManager
from mxrec.compat import estimator_internals
from mxrec.config import checks
from mxrec.embedding.lifecycle import get_rank_id, get_rank_size
from mxrec.embedding.table.shards import initialized_contents
from mxrec.embedding.table.table import inner_of
from mxrec.estimator import ranks
from mxrec.format.folder import check_local
from mxrec.io import exports, paths
from mxrec.runtime.ascend.session_options import host_config
from mxrec.runtime.ranks import lockstep
from mxrec.serving.layouts import Options
from mxrec.session import coverage, stock_estimators, stock_savers
from mxrec.session.saver import options_of
from mxrec.session.warm_source import is_at_url

_DEFAULTS = {
    "full_every": 1,
    "evict": True,
    "missing": "error",
    "rename": None,
    "optimizer_state": "load",
    "on_overflow": "error",
}
_MODES = tf.estimator.ModeKeys
_HOOKS = {
    _MODES.TRAIN: "training_chief_hooks",  # Every rank is a chief, and these hooks run first.
    _MODES.EVAL: "evaluation_hooks",
    _MODES.PREDICT: "prediction_hooks",
}


class WithTables(estimator_internals.EstimatorHooks):
    """Goes before an Estimator class among the bases, and adds options for its tables.

    Any Estimator saves, restores, warm-starts and exports tables with the variables. This one also
    keeps several ranks in step, which all make the same calls, and reads and exports at URLs.

    Args:
      *arguments, **keywords: those of the other class.
      full_every, evict, missing, rename, optimizer_state, on_overflow: as for `mxrec.Saver`.
      save_on_sigterm: once any rank has had SIGTERM, `train` saves and returns.
      updatable, quantize: as for `mxrec.export_saved_model`, in every export, the exporters' too.

    Raises:
      ValueError: an argument is wrong.

    >>> import mxrec.estimator
    >>> class MyEstimator(mxrec.estimator.WithTables, tf.estimator.Estimator):  # Or NPUEstimator.
    ...     pass
    """

    config: Any
    model_dir: str

    def __init__(
        self,
        *arguments: Any,
        full_every: int = 1,
        evict: bool = True,
        missing: str = "error",
        rename: Mapping[str, str] | None = None,
        save_on_sigterm: bool = False,
        updatable: bool = False,
        quantize: str | None = None,
        optimizer_state: str = "load",
        on_overflow: str = "error",
        **keywords: Any,
    ) -> None:
        options = full_every, evict, missing, rename, optimizer_state, on_overflow
        self._of_tables: dict[str, Any] = dict(zip(_DEFAULTS, options))
        CheckpointManager(**self._of_tables)  # It checks them.
        self._save_on_sigterm = checks.boolean("save_on_sigterm", save_on_sigterm)
        self._mxrec_export_options = Options.checked(updatable, quantize)
        self._is_exporting = False
        stock_savers.install()
        source = keywords.get("warm_start_from")
        if isinstance(source, (str, bytes)) and is_at_url(source):  # TensorFlow would look there.
            keywords["warm_start_from"] = tf.estimator.WarmStartSettings(source)
        super().__init__(*arguments, **keywords)
        check_prefix("model_dir", check_local("model_dir", self.model_dir))
        stock_estimators.check_config(self.config)
        loop = getattr(self.config, "iterations_per_loop", None) or 1
        if loop > 1:
            wanted = "1, as each step needs the host"
            raise checks.refuse("the RunConfig's iterations_per_loop", wanted, loop)
        self._given_config, self._given_warm_start = self._session_and_warm_start()

    def eval_dir(self, name: str | None = None) -> str:
        """The folder of an evaluation's summaries. Ranks other than 0 have their own."""
        stock = super().eval_dir(name)  # type: ignore[misc]
        return os.path.join(self._summary_dir(), os.path.relpath(stock, self.model_dir))

    def evaluate(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        """As `tf.estimator.Estimator.evaluate`. Metrics cover the examples of all ranks."""
        results = super().evaluate(*arguments, **keywords)  # type: ignore[misc]
        # BestExporter reads rank 0's summaries, and must find the same ones on every rank.
        lockstep.together("estimator: ending the evaluation", lambda: None)
        return results

    def export_saved_model(self, *arguments: Any, **keywords: Any) -> bytes:
        """As the Estimator's. The keywords `updatable` and `quantize` hold for this one alone."""
        usual = self._mxrec_export_options
        given = (keywords.pop(name, value) for name, value in usual._asdict().items())
        self._mxrec_export_options = Options.checked(*given)
        try:
            return super().export_saved_model(*arguments, **keywords)  # type: ignore[misc]
        finally:
            self._mxrec_export_options = usual

    def _summary_dir(self) -> str:
        rank = get_rank_id()
        return os.path.join(self.model_dir, f"rank_{rank}") if rank else self.model_dir

    def _read_input(self, stock: Callable[[], Any], mode: str) -> Any:
        return ranks.ending_together(stock(), mode) if get_rank_size() > 1 else stock()

    def _build_model(self, stock: Callable[[], Any], mode: str) -> Any:
        tf.add_to_collection(coverage.ESTIMATOR_OPTIONS, self._of_tables)
        spec = stock()
        own, scaffold = stock_estimators.saver_of(spec), spec.scaffold
        if isinstance(own, Saver):
            for name in (name for name in _DEFAULTS if self._of_tables[name] != _DEFAULTS[name]):
                raise ValueError(f"the model has its own mxrec.Saver, so give {name} to that")
            tf.add_to_collection(coverage.ESTIMATOR_OPTIONS, options_of(own))
        if self._is_exporting:
            config = host_config()
            config.allow_soft_placement = True
            self._use(config, self._given_warm_start)
            return spec
        self._use(session_config(self._given_config), self._warm_start())
        tables = [inner_of(table) for table in coverage.tables_in(tf.get_default_graph())]

        def initialize(_: Any, sess: tf.Session) -> None:  # Only where no checkpoint is restored.
            initialized_contents(tables, sess)
            if scaffold.init_fn is not None:  # It may write rows.
                scaffold.init_fn(sess)

        hooks = [ranks.InStep(mode)] if get_rank_size() > 1 else []
        return spec._replace(
            scaffold=tf.train.Scaffold(init_fn=initialize, copy_from_scaffold=scaffold),
            **{_HOOKS[mode]: [*hooks, *getattr(spec, _HOOKS[mode])]},
        )

    def _warm_start(self) -> Any:
        """A source at a URL is not fetched once a checkpoint has taken its place."""
        settings = self._given_warm_start
        if settings is None or not is_at_url(settings):
            return settings
        latest = lockstep.on_first(
            "warm start: looking for a checkpoint",
            lambda: tf.train.latest_checkpoint(self.model_dir),
        )
        return None if latest else settings

    def _run_training(
        self, stock: Callable[..., Any], spec: Any, hooks: Sequence[Any], listeners: Sequence[Any]
    ) -> Any:
        hooks, training = list(hooks), list(spec.training_hooks)
        chief = list(spec.training_chief_hooks)
        saving = [
            h for h in hooks + training + chief if isinstance(h, tf.train.CheckpointSaverHook)
        ]
        secs, steps = self.config.save_checkpoints_secs, self.config.save_checkpoints_steps
        if not saving and (secs or steps):  # TensorFlow would make it, out of the reach of timers.
            saving = [
                tf.train.CheckpointSaverHook(self.model_dir, secs, steps, scaffold=spec.scaffold)
            ]
            chief += saving
        if self._save_on_sigterm and not saving:
            raise ValueError(
                "save_on_sigterm needs checkpoints; set save_checkpoints_steps or "
                "save_checkpoints_secs in the RunConfig"
            )
        training.append(ranks.StopTogether(self._save_on_sigterm))
        if get_rank_size() > 1:
            hooks.insert(0, ranks.AgreedTimers(saving))
        if get_rank_id() > 0:
            estimator_internals.redirect_summaries(self.model_dir, self._summary_dir())
        spec = spec._replace(training_hooks=training, training_chief_hooks=chief)
        return stock(spec, hooks, listeners)

    def _export(self, stock: Callable[[str], Any], base: Any) -> bytes:
        def export() -> str:
            folder, version = paths.check("export_dir_base", os.fsdecode(base)), int(time.time())
            while paths.file_system(folder).exists(os.path.join(folder, str(version))):
                version += 1
            target = os.path.join(folder, str(version))
            with exports.staged(target) as stage:
                os.rename(stock(str(stage.scratch)), stage.model)
            return target

        self._is_exporting = True
        try:
            path = lockstep.on_first("estimator: exporting", export)
        finally:
            self._is_exporting = False
        paths.file_system(path).refresh(path)
        return os.fsencode(path)


class Estimator(WithTables, tf.estimator.Estimator):
    """A `tf.estimator.Estimator` with options for its tables, which runs on any number of ranks.

    Args:
      *arguments, **keywords: those of `tf.estimator.Estimator`. The `model_fn` makes its tables
        with `mxrec.get_embedding_table`, and needs no hook or saver.
      full_every, evict, missing, rename, optimizer_state, on_overflow, save_on_sigterm, updatable,
        quantize: as for `WithTables`.

    Raises:
      ValueError: an argument is wrong, or the config has a strategy, or workers and no server.

    >>> import mxrec.estimator
    >>> def model_fn(features, mode):
    ...     table = mxrec.get_embedding_table("item", 8, 1000)
    ...     loss = tf.nn.l2_loss(mxrec.embedding_lookup(table, features))
    ...     step = mxrec.SGDOptimizer(0.1).minimize(loss, tf.train.get_global_step())
    ...     return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)
    >>> estimator = mxrec.estimator.Estimator(model_fn, "run")
    >>> estimator = estimator.train(lambda: tf.constant([7], tf.int64), steps=2)
    >>> mxrec.read_table(estimator.latest_checkpoint(), "item")[0].tolist()
    [7]
    """
