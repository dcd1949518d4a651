import pytest

from tests.sdk.viewer.runs import viewer, write_run


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("viewer") / "demo")


@pytest.fixture(scope="session")
def url(run_folder):
    with viewer(run_folder) as url:
        yield url
