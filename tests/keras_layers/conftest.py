"""The tests in `any_keras` run on Keras 2 as well, and the others need Keras 3."""

from pathlib import Path

import pytest

from tests.environment import HAS_KERAS_3, TENSORFLOW

collect_ignore = ["any_keras"] if TENSORFLOW < (2, 6) else []
if not HAS_KERAS_3:
    collect_ignore += [path.name for path in Path(__file__).parent.glob("test_*.py")]
    collect_ignore.remove("test_requirements.py")


@pytest.fixture(autouse=True)
def _runtime(start):
    start(log_level="WARNING")
