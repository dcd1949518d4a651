import pytest

from agentsdk.common.log import warn_once
from tests.sdk.engines.embedded.support import plain_model


@pytest.fixture
def model(tiny_model):
    return plain_model(tiny_model())


@pytest.fixture(autouse=True)
def fresh_warnings():
    warn_once.cache_clear()
