"""Fixtures for the whole suite: back ends, the runtime, graphs and sessions."""

import gc
import logging
import signal

import hypothesis
import pytest
import tensorflow.compat.v1 as tf
import toml

import mxrec

pytest.register_assert_rewrite("tests.driver", "tests.model")

BACKENDS = ["native", "device"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    # Most health checks time things, and would fail on a busy machine.
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_configure():
    # A shell starts its background jobs deaf to Ctrl-C, which some tests press.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_itemcollected(item):
    if "s3" in item.fixturenames:
        item.add_marker("services")


def pytest_collection_finish():
    # Building graphs sets off many collections, and each would visit all of TensorFlow's objects.
    gc.freeze()


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The name of each back end in turn."""
    return request.param


@pytest.fixture
def start(tmp_path_factory):
    """`start(**keys)` starts the runtime, or restarts it, with those `[mxrec]` keys."""
    started = False

    def start_with(**keys):
        nonlocal started
        if started:
            mxrec.shutdown()
            started = False
        path = tmp_path_factory.mktemp("config") / "mxrec.toml"
        path.write_text(toml.dumps({"mxrec": keys}), encoding="utf-8")
        mxrec.init(path)
        started = True

    yield start_with
    if started:
        mxrec.shutdown()


@pytest.fixture
def runtime(start, backend):
    """A running runtime, on each back end in turn."""
    start(backend=backend)


@pytest.fixture
def graph():
    """A fresh default graph."""
    with tf.Graph().as_default() as fresh:
        yield fresh


@pytest.fixture
def sess(runtime, graph):
    """A session on a fresh default graph, on each back end in turn. It has run nothing."""
    session = tf.Session(graph=graph)
    yield session
    session.close()


@pytest.fixture
def native_sess(start, graph):
    """Like `sess`, for what only the native back end promises."""
    start(backend="native")
    session = tf.Session(graph=graph)
    yield session
    session.close()


@pytest.fixture
def warnings_logged():
    """A list that receives the text of each warning on the `mxrec` logger."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("mxrec")
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
