import pytest
from support.postgres import Postgres

from midstream import Store

ON_POSTGRES = pytest.param("postgres", marks=[pytest.mark.real, pytest.mark.xdist_group("postgres")])


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


def _location(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database()
    return str(tmp_path / "chats.db") if request.param == "sqlite" else None


@pytest.fixture(params=["sqlite", ON_POSTGRES])
def location(request, tmp_path):
    """Of a store that several processes can share."""
    return _location(request, tmp_path)


@pytest.fixture(params=["memory", "sqlite", ON_POSTGRES])
def stores(request, tmp_path):
    """Two stores on one database, as two processes would have. In memory they are the same."""
    location = _location(request, tmp_path)
    with Store(location) as one, Store(location) if location else one as other:
        yield one, other


@pytest.fixture
def chats(stores):
    return [store.conversation("t1", owner="u1") for store in stores]


@pytest.fixture
def chat(chats):
    return chats[0]
