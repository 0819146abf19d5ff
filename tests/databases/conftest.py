import pytest
from hospital import Hospital
from servers import Postgres


@pytest.fixture(scope="session")
def postgres_18():
    with Postgres(version=18) as server:
        yield server.start()


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_versions"):
        metafunc.parametrize("server_fixture", ["postgres", "postgres_18"], ids=["debian", "18"])


@pytest.fixture
def server_fixture():
    return "postgres"


@pytest.fixture
def hospital(request, server_fixture, install):
    """An installation with a new database, before `launch`."""
    installed = install(kind=Hospital)
    with installed.stack:
        yield installed.create(request.getfixturevalue(server_fixture))
