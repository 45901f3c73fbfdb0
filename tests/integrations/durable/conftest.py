import os
import shutil

import pytest
from integrations.durable.cluster import Cluster
from integrations.durable.server import shared_server
from support.shared import missing
from temporalio.client import Client


@pytest.fixture(scope="session")
def address(tmp_path_factory):
    if not shutil.which("temporal"):
        missing("Temporal's `temporal` command is not on PATH")
    folder = tmp_path_factory.getbasetemp()
    with shared_server(folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) as address:
        yield address


@pytest.fixture
async def client(address):
    return await Client.connect(address)


@pytest.fixture
async def cluster(address, client, tmp_path):
    with Cluster(address, client, tmp_path) as cluster:
        yield cluster
