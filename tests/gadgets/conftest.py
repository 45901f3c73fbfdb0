import pytest

from midstream.gadgets import Workspace


@pytest.fixture
def root(tmp_path):
    folder = tmp_path.resolve() / "project"
    folder.mkdir()
    return folder


@pytest.fixture
def workspace(root):
    return Workspace(root)
