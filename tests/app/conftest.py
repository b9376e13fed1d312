import pytest


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    from tests.app.serving import run_server

    with run_server(tmp_path_factory.mktemp("data")) as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    from tests.app.postgres import run_cluster

    with run_cluster() as cluster:
        yield cluster


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    """Return the address of an empty database of each kind; None for SQLite."""
    return request.getfixturevalue("postgres").create_database() if request.param == "postgresql" else None
