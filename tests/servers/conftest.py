import secrets

import pytest

from tests.servers.cluster import Cluster, View, short_recovery


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    started = Cluster(tmp_path_factory.mktemp("servers"))
    yield started
    started.close()


@pytest.fixture
def view(cluster, start):
    """The cluster, with a container for this test's variables and tables."""
    start(backend="native")
    with short_recovery():
        yield View(cluster.jobs, f"test{secrets.token_hex(8)}")
