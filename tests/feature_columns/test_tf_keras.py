"""The newest TensorFlow has Keras 2 as `tf_keras`, which takes a process of its own."""

import pytest

from tests.environment import ROOT, newest_only
from tests.keras_layers.test_processes import run_tests


@newest_only
@pytest.mark.slow
def test_columns_in_tf_keras():
    files = [ROOT / "tests/feature_columns" / name for name in ("test_keras.py", "test_layers.py")]
    run_tests(*files, TF_USE_LEGACY_KERAS="1")
