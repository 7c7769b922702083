import pytest

from tests.runner.cluster.hosts import Cluster


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as started:
        yield started
