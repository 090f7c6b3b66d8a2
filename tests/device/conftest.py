import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.device import stand_in


@pytest.fixture
def device_sess(start, graph):
    start(backend="device")
    with tf.Session(graph=graph) as session:
        yield session


@pytest.fixture
def npu(monkeypatch, tmp_path):
    """The stand-in adapter, installed but not imported, with no CANN."""
    monkeypatch.setenv("ASCEND_OPP_PATH", str(tmp_path))
    with stand_in.installed() as npu:
        yield npu
        mxrec.shutdown()


@pytest.fixture
def ascend(npu, start):
    """A runtime that builds its graphs for the stand-in."""
    start()
    return npu
