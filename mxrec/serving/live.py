"""Serves an updatable export in this process, and follows a checkpoint folder beside it."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import threading
from typing import Any

import numpy as np

from mxrec.config import checks
from mxrec.io import paths
from mxrec.serving.polling import check_poll_secs, poll
from mxrec.serving.versions import Versions

_LOG = logging.getLogger("mxrec")


class LiveModel:
    """Serves an updatable export, and keeps it at a checkpoint folder's latest step.

    Rows follow, and so do the dense weights of any checkpoint that holds them. A request sees the
    dense weights of one step. Any thread may predict, also during a refresh. It needs no
    `mxrec.init`. As a context manager, it closes itself.

    Args:
      export_dir: an export that was made with `updatable=True`, or a folder of such exports whose
        names are numbers. Of those it serves the highest, and moves to each new one.
      save_path: the folder that the trainer saves into. It need not exist yet.
      poll_secs: how often a thread looks for a new step or export, after a first look in this
        call. One that cannot be served gives a warning. With None, only `refresh` looks.
      dense: with False, the dense weights stay as they were exported.

    Raises:
      ValueError: an argument is wrong, or the export is damaged or not updatable.

    >>> with tf.Graph().as_default(), tf.Session() as sess:
    ...     table = mxrec.get_embedding_table("item", 1, 100, weights=([7], [[1.0]]))
    ...     ids = tf.placeholder(tf.int64, [None])
    ...     bias = tf.Variable(0.0)
    ...     outputs = {"rows": mxrec.embedding_lookup(table, ids) + bias}
    ...     _ = sess.run([mxrec.get_init_hashtable_op(), bias.initializer])
    ...     mxrec.export_saved_model(sess, "export", {"ids": ids}, outputs, updatable=True)
    ...     _ = sess.run([table.upsert([8], [[2.0]]), bias.assign(0.5)])
    ...     _ = mxrec.Saver().save(sess, "ckpt/model", 5)
    >>> with mxrec.serving.LiveModel("export", "ckpt") as model:
    ...     model.step, model.predict(ids=[7, 8])["rows"].tolist()
    (5, [[1.5], [2.5]])
    """

    def __init__(
        self,
        export_dir: str | bytes | os.PathLike[str],
        save_path: str | os.PathLike[str],
        poll_secs: float | None = 1.0,
        *,
        dense: bool = True,
    ) -> None:
        if poll_secs is not None:
            poll_secs = check_poll_secs("poll_secs", poll_secs)
        if isinstance(export_dir, bytes):  # As an Estimator gives it.
            export_dir = os.fsdecode(export_dir)
        path = paths.check("export_dir", export_dir)
        self._versions = versions = Versions(path, save_path, checks.boolean("dense", dense))
        self._thread: threading.Thread | None = None
        if poll_secs is None:
            return
        with contextlib.ExitStack() as stack:
            stack.callback(versions.close)
            versions.current.warm_up_updates()
            versions.current.follower.try_refresh(versions.closed)
            arguments = versions.try_refresh, poll_secs, versions.closed, self._tell
            self._thread = threading.Thread(
                target=poll, args=arguments, name="mxrec-follower", daemon=True
            )
            self._thread.start()
            atexit.register(self.close)  # Python must not end under a running op.
            stack.pop_all()

    def _tell(self, step: int) -> None:
        _LOG.debug("the model %s serves step %d", self.export_dir, step)

    def predict(self, **inputs: Any) -> dict[str, np.ndarray]:
        """The outputs of the signature `serving_default`, by name, for its inputs by name.

        Raises:
          ValueError: an input is missing or unknown, or has the wrong type or shape.
        """
        with self._versions.using() as export:
            outputs = export.predict(inputs)
        if self._versions.is_numbered:
            self._versions.sample = inputs
        return outputs

    @property
    def export_dir(self) -> str:
        """The export that is being served, as an absolute path or a URL."""
        return self._versions.current.path

    @property
    def step(self) -> int | None:
        """The step that all tables have reached, or None while their rows are of no save."""
        with self._versions.using() as export:
            saves = [table.state.at for table in export.status().tables]
        return None if None in saves else min(save.step for save in saves if save)

    @property
    def dense_step(self) -> int | None:
        """The step of the dense weights, or None while they are the exported ones."""
        with self._versions.using() as export:
            dense = export.status().dense
        return dense.state.at.step if dense and dense.state.at else None

    def stats(self) -> dict[str, dict[str, int]]:
        """Counts of the requests' lookups since this model was made.

        Returns:
          By table name, a dict of `read_lookups`, which counts each occurrence of an id but no
          padding, and `read_misses`, which counts those that had no row.

        Raises:
          ValueError: the export was made by a release whose exports do not count.
        """
        return self._versions.reads()

    def refresh(self) -> int | None:
        """Moves to the newest export and the folder's latest step, if any, and gives `step`.

        Raises:
          ValueError: that step or export is damaged, or the two do not match in their tables or
            dense weights. The model goes on serving.
          OSError: the disk or the store failed.
        """
        step = self._versions.refresh()
        return self.step if step is None else step

    def close(self) -> None:
        """Stops following, and frees the model."""
        self._versions.closed.set()
        if self._thread is not None:
            self._thread.join()
            atexit.unregister(self.close)
        self._versions.close()

    def __enter__(self) -> LiveModel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
