"""The callback that saves and resumes a whole model, on any number of ranks."""

from __future__ import annotations

import dataclasses
import logging
import os
import weakref
from typing import Any, Callable, Mapping

import numpy as np

from mxrec.checkpoint import latest_step
from mxrec.checkpoint.coordination import collective
from mxrec.checkpoint.dense.named_arrays import Arrays, ArraysReader, ArraysWriter
from mxrec.checkpoint.load.matching import Matching
from mxrec.checkpoint.manager import CheckpointManager, LoadRequest, SaveRequest, check_tables
from mxrec.compat.keras.versions import keras
from mxrec.config import checks
from mxrec.embedding.table.table import StaticEmbTable
from mxrec.io import paths
from mxrec.keras import edits, model_state, tables
from mxrec.keras.holder import holders_in
from mxrec.keras.model_state import step_of
from mxrec.runtime.ranks import lockstep

_LOG = logging.getLogger("mxrec")


@dataclasses.dataclass
class _Run:
    """What the callbacks know of a model that they have restored, saved or seen training.

    Attributes:
      fingerprints: those of the rows and weights that the program wrote before the first step.
      epochs: for each folder that it has come from or goes to, how many epochs have ended there.
    """

    fingerprints: list[str]
    epochs: dict[str, int] = dataclasses.field(default_factory=dict)


# `fit` must not restore these models.
_runs: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()


class Checkpoint(keras.callbacks.Callback):
    """Saves a model's tables, dense weights and optimizer as one step, and resumes from the last.

    It works on any number of ranks, and a checkpoint resumes on any other. All ranks need it.
    A step is numbered by the batches that the optimizer has seen, and appears whole or not at all.
    When `fit` starts, a model that has not been trained or restored is restored from the folder.

    Args:
      directory: a folder of checkpoints, as for `mxrec.EmbeddingTableSaver`.
      save_freq: `"epoch"` to save after each epoch, or a number of batches to save that often.
        Either way it saves when `fit` ends.
      max_to_keep: how many of the newest steps to keep. By default, all.
      full_every: of this many saves one is whole, and the others hold only the rows that changed.
      start_from: another callback's folder, such as yesterday's. While `directory` has no step, the
        model gets that folder's rows, weights and optimizer, and starts at epoch 0.
      missing, rename, optimizer_state, on_overflow: as for `mxrec.Saver`. An optimizer that starts
        anew counts its steps from 0.

    Raises:
      ValueError: an argument is out of range. Restoring raises it if the checkpoint does not fit
        the model, which is then unchanged.
      RuntimeError: `fit` raises it if restoring would undo a change that the program has made to a
        table or a layer. Call `restore` before making the change.

    >>> import keras
    >>> def build():
    ...     layer = mxrec.keras.layers.SquashedEmbedding(4, 100, name="item")
    ...     ids = keras.Input((2,), dtype="int64")
    ...     model = keras.Model(ids, keras.layers.Dense(1)(layer(ids)))
    ...     model.compile("adam", "mse")
    ...     return model
    >>> checkpoint = mxrec.keras.callbacks.Checkpoint("checkpoints")
    >>> _ = build().fit(np.array([[1, 2]]), np.ones(1), epochs=3, verbose=0, callbacks=[checkpoint])
    >>> checkpoint.restore(build())
    3
    """

    def __init__(
        self,
        directory: Any,
        save_freq: int | str = "epoch",
        *,
        max_to_keep: int | None = None,
        full_every: int = 1,
        start_from: Any = None,
        missing: str = "error",
        rename: Mapping[str, str] | None = None,
        optimizer_state: str = "load",
        on_overflow: str = "error",
    ) -> None:
        super().__init__()
        self.directory = paths.check("directory", directory)
        self.start_from = None if start_from is None else paths.check("start_from", start_from)
        if self.start_from and _key(self.start_from) == _key(self.directory):
            wanted = "another folder than directory, which is resumed from without it"
            raise checks.refuse("start_from", wanted, self.start_from)
        if save_freq != "epoch":
            checks.integer('save_freq, unless "epoch",', save_freq, 1, checks.INT64_MAX)
        self._period = None if save_freq == "epoch" else int(save_freq)
        self._manager = CheckpointManager(
            max_to_keep=max_to_keep,
            full_every=full_every,
            missing=missing,
            rename=rename,
            optimizer_state=optimizer_state,
            on_overflow=on_overflow,
        )
        self._saved_step, self._has_begun_epoch = 0, False
        self._key = _key(self.directory)  # A program may change its working folder.

    def restore(
        self,
        model: Any,
        step: int | None = None,
        *,
        missing: str | None = None,
        rename: Mapping[str, str] | None = None,
        optimizer_state: str | None = None,
        on_overflow: str | None = None,
    ) -> int:
        """Gives a built model, and its optimizer if it has one, a checkpoint's state.

        It reads `directory` or, if that has no step, `start_from`.

        Args:
          model: a model like the one that was saved. Tables are matched by name.
          step: by default the one that was saved last. If the folder has none and there is no
            `start_from`, nothing changes.
          missing, rename, optimizer_state, on_overflow: as for `EmbeddingTableSaver.load`, in place
            of the callback's own.

        Returns:
          How many epochs had ended, for `fit`'s `initial_epoch`. It is 0 after `start_from`.

        Raises:
          ValueError: the checkpoint is missing, damaged or does not fit the model. Nothing has
            changed.
        """
        tables.start()
        matching = self._manager.matching.in_call(missing, rename, optimizer_state, on_overflow)
        source = self._source()
        if source is None and step is None:
            return 0
        self._load(model, source or self.directory, step, matching)
        return _runs[model].epochs.get(self._key, 0)

    def save(self, model: Any) -> int:
        """Saves a model now, as after a change made by hand. All ranks must call it.

        Args:
          model: a built and compiled model.

        Returns:
          The step, which is the number of batches that the optimizer has seen. An earlier save of
          that step is replaced.

        Raises:
          ValueError: the model is not built or not compiled.
          RuntimeError: there is a checkpoint, and the model has been neither restored nor trained.
          OSError: the disk or the server failed. Earlier steps are as they were.
        """
        tables.start()
        holders_in(model)  # It refuses what is no model.
        if getattr(model, "optimizer", None) is None or not (model.built or step_of(model)):
            raise ValueError(
                "a checkpoint holds the weights and the optimizer; compile the model, and call a "
                "subclassed one once, before it is saved"
            )
        if self._is_new(model):
            source = self._source()
            if source is not None:
                raise RuntimeError(
                    f"the model has been neither restored nor trained, and would take the place of "
                    f"the checkpoint in {source}; call restore(model) first, or use a new folder"
                )
        self._adopt(model)
        self._save(model)
        return self._saved_step

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        if self._is_new(model):
            source = self._source()
            if source is not None:
                made = edits.made_to(model)
                self._load(model, source, None, self._manager.matching, made)
        self._adopt(model)
        self._saved_step, self._has_begun_epoch = step_of(model), False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._period and step_of(self.model) // self._period > self._saved_step // self._period:
            self._save(self.model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._has_begun_epoch = True
        self._note_epochs(epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._note_epochs(epoch + 1)
        if not self._period or step_of(self.model) == self._saved_step:
            self._save(self.model)

    def on_train_end(self, logs: Any = None) -> None:
        if step_of(self.model) != self._saved_step:
            self._save(self.model)
        done = _runs[self.model].epochs.get(self._key, 0)
        if done and not self._has_begun_epoch and lockstep.is_first():
            _LOG.warning(
                "fit has trained no step, as the run in %s has ended %d epochs already; to train "
                "on new data, give Checkpoint a new folder, and this one as start_from",
                *(self.directory, done),
            )

    @staticmethod
    def _is_new(model: Any) -> bool:
        return model not in _runs and step_of(model) == 0

    def _source(self) -> str | None:
        """The folder that a new model is restored from, if any."""

        def find() -> bool:
            if latest_step(self.directory) is not None:
                return True
            if self.start_from and latest_step(self.start_from) is None:
                raise ValueError(
                    f"start_from is {self.start_from}, which has no checkpoint; correct it or, on "
                    "the first day, pass start_from=None"
                )
            return False

        resumes = collective.on_first("load: finding the step", find)
        return self.directory if resumes else self.start_from

    def _adopt(self, model: Any) -> None:
        """Goes on with a model as it is."""
        known = _runs[model].epochs if model in _runs else {}
        if self.start_from and not {_key(self.start_from), self._key} & known.keys():
            raise RuntimeError(
                f"the model has been trained or restored, but not from start_from, which is "
                f"{self.start_from}; call restore(model) first, or leave start_from out"
            )
        if model not in _runs:
            _runs[model] = _Run([] if step_of(model) else list(edits.made_to(model).written))
        _runs[model].epochs.setdefault(self._key, 0)

    def _note_epochs(self, epochs: int) -> None:
        _runs[self.model].epochs[self._key] = epochs

    def _load(
        self,
        model: Any,
        folder: str,
        step: int | None,
        matching: Matching,
        made: edits.Edits | None = None,
    ) -> None:
        """`made` are the changes that the load must not undo."""
        runs: list[_Run] = []
        resuming = folder == self.directory

        def prepare(stored: Arrays) -> Callable[[], None]:
            fingerprints = [str(each) for each in stored.get("fingerprints", ())]
            if made is not None:
                made.refuse_undoing(fingerprints, folder)
            runs.append(
                _Run(fingerprints, {self._key if resuming else _key(folder): int(stored["epochs"])})
            )
            return model_state.assignment(model, stored, matching, folder)

        request = LoadRequest(folder, matching, step, ArraysReader(prepare), resuming)
        step = self._manager.load(_tables(model), None, lambda: request)
        for holder in holders_in(model):
            holder.proxy.forget_steps()
        edits.forget(model)
        _runs[model] = runs[-1]
        _LOG.info("%s from step %d of %s", "resumed" if resuming else "started", step, folder)

    def _save(self, model: Any) -> None:
        step, run = step_of(model), _runs[model]
        arrays: Arrays = {
            "epochs": np.array(run.epochs[self._key], np.int64),
            **model_state.arrays_of(model),
            **({"fingerprints": np.array(run.fingerprints)} if run.fingerprints else {}),
        }
        spared = [holder.table for holder in holders_in(model) if not holder.evicts]
        request = SaveRequest(self.directory, step, ArraysWriter(arrays), spared=spared)
        self._manager.save(_tables(model), None, lambda: request)
        edits.forget(model)
        self._saved_step = step


def _key(folder: str) -> str:
    """The same for every spelling of a folder."""
    return folder if paths.is_url(folder) else os.path.realpath(folder)


def _tables(model: Any) -> list[StaticEmbTable]:
    found = [holder.table for holder in holders_in(model)]
    return check_tables(found) if found else []
