import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def inside_the_cluster():
    """These tests submit jobs and cut links, which must not reach a real cluster."""
    assert os.environ.get("SLURM_CONF") == "/run/cluster/slurm.conf", "run `make test-cluster`"
