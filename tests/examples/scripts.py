"""Runs an example in the calling process, which saves importing TensorFlow again."""

import contextlib
import io
import runpy
import sys
from unittest import mock

import tensorflow.compat.v1 as tf
import toml

import mxrec
from tests.environment import ROOT


def run_example(name, *arguments):
    """Returns what `python examples/NAME.py ARGUMENTS` prints."""
    script, printed = ROOT / "examples" / f"{name}.py", io.StringIO()
    with contextlib.ExitStack() as stack:
        argv, path = list(map(str, [script, *arguments])), [str(script.parent), *sys.path]
        stack.enter_context(mock.patch.multiple(sys, argv=argv, path=path))
        stack.enter_context(contextlib.redirect_stdout(printed))
        # A graph of its own, in place of graph mode for all later tests.
        stack.enter_context(mock.patch.object(tf, "disable_eager_execution"))
        stack.enter_context(tf.Graph().as_default())
        stack.callback(tf.logging.set_verbosity, tf.logging.get_verbosity())
        stack.callback(mxrec.shutdown)
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as ending:
            if ending.code:
                raise
    return printed.getvalue()


def run_examples(*commands):
    return "".join(run_example(*command) for command in commands)


def changed_config(name, folder, **model):
    """A copy of an example's config in `folder`, with those keys of `[model]` changed."""
    config = toml.load(ROOT / "configs" / f"{name}.toml")
    config["model"].update(model)
    folder.mkdir(exist_ok=True)
    (folder / "config.toml").write_text(toml.dumps(config), encoding="utf-8")
    return folder / "config.toml"
