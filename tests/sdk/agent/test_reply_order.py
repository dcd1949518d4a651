from agentsdk.testing import run_agent
from tests.scripted import ROW, agent_of


def test_each_reply_keeps_its_place_among_those_of_all_chats():
    async def run(self, params, **fields):
        judge, solver = self.chat("judge", "Who won?"), self.chat("solver", "Go.")
        await solver.reply(params)
        await solver.fork("critic").reply(params)
        solver.add("user", "Again.")
        await solver.reply(params)
        await judge.reply(params)

    samples = run_agent(agent_of(run), ROW, "Hi").samples
    orders = {sample.role: sample.reply_order for sample in samples}
    assert orders == {"judge": [4], "solver": [1, 3], "critic": [2]}
