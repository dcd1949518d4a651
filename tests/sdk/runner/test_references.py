import pytest

from agentsdk import Agent, diagnose, load_config, load_rows
from agentsdk.common.log import run_warnings
from agentsdk.runner.runner import check_agents

ANSWERS = ["2", "ask the teacher", ["3"], "Paris", {"target": 55}]
ROWS = [{"question": "?", "answer": answer} for answer in ANSWERS]
CONFIG = load_config({"model": "absent/", "data": {"train": ROWS}})
REPORT = "fail on 2 of the 5 rows that were checked (counted from 0: 1, 4). Row 1: The reference"


class ScoresItself(Agent):
    async def run(self, sampling_params, *, raw_prompt, answer):
        return float((await self.chat("assistant", raw_prompt).reply()).text == answer)


class GradesInHelper(Agent):
    async def run(self, sampling_params, *, raw_prompt):
        async def attempt():
            return await self.grade(await self.chat("assistant", raw_prompt).reply())

        return await attempt()


@pytest.mark.parametrize("agent", [None, GradesInHelper, ScoresItself])
def test_unreadable_references_are_reported_at_the_start_if_they_will_be_graded(caplog, agent):
    with run_warnings():
        check_agents(CONFIG, load_rows(ROWS), agent)
    assert (REPORT in caplog.text) == (agent is not ScoresItself)


def test_doctor_fails_on_unreadable_references():
    finding = next(finding for finding in diagnose(CONFIG) if finding.name == "data.train")
    assert not finding.ok and REPORT in finding.detail
