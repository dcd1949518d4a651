import functools

import pytest

from tests.sdk.viewer.runs import MODEL, WRITERS


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """`run_folder("gdpo")` is the folder of one of `WRITERS`, which is run once."""
    root = tmp_path_factory.mktemp("viewer")

    @functools.cache
    def folder(name):
        WRITERS[name](MODEL, root / name)
        return root / name

    return folder
