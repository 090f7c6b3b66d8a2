import pytest
import tensorflow.compat.v1 as tf

from mxrec.compat.keras.requirements import has_keras_2

collect_ignore = (
    [] if hasattr(tf, "estimator") else ["test_canned.py", "test_ranks.py", "test_servers.py"]
)
collect_ignore += [] if has_keras_2() else ["test_keras.py"]


@pytest.fixture
def native(start):
    start(backend="native")
