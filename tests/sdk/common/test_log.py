import pytest

from agentsdk.common.log import run_warnings, warn_once
from agentsdk.common.threads import in_model_thread, in_thread


@pytest.mark.anyio
async def test_each_run_warns_once_whichever_thread_asks(caplog):
    for runs in (1, 2):
        with run_warnings():
            await in_model_thread(warn_once, "careful")
            await in_thread(warn_once, "careful")
            warn_once("careful")
        assert caplog.messages == ["careful"] * runs
