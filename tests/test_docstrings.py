"""`help()` on a public name says how to call it, with an example that runs."""

import doctest
import enum
import inspect
import re

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests import public
from tests.environment import IS_NEWEST, TENSORFLOW

# Estimators are gone from the newest TensorFlow.
_NAMES = public.everything() if IS_NEWEST else {}
_NAMES.update(public.names_of("mxrec.estimator") if TENSORFLOW == (2, 6) else {})
_CALLABLE = {value: name for name, value in reversed(list(_NAMES.items())) if callable(value)}
each_name = pytest.mark.parametrize("value", list(_CALLABLE), ids=list(_CALLABLE.values()))


@each_name
def test_the_docstring_describes_the_arguments_and_the_result(value):
    text = inspect.getdoc(value)
    if isinstance(value, enum.EnumMeta) or value is mxrec.StaticEmbTable:  # Nobody calls these.
        assert text
        return
    arguments = [
        name
        for name, each in public.signature_of(value).parameters.items()
        if name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    described = text.partition("Args:")[2]
    assert [name for name in arguments if not re.search(rf"\b{name}\b", described)] == []
    assert "Raises:" in text or not arguments
    gives = not inspect.isclass(value) and value.__annotations__["return"] not in (None, "None")
    assert "Returns:" in text or not (gives and arguments)


@each_name
def test_the_example_runs(value, start, tmp_path, monkeypatch):
    start()
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for test in doctest.DocTestFinder().find(value, globs={"mxrec": mxrec, "np": np, "tf": tf}):
        runner.run(test)
    assert runner.tries and not runner.failures
