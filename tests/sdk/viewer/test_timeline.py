from agentsdk.testing import run_agent
from agentsdk.viewer.timeline import timeline
from tests.scripted import ROW, agent_of


def spoken(run):
    rollout = run_agent(agent_of(run), ROW, "Hi")
    samples = [(rollout.samples[said["sample"]], said) for said in timeline(rollout)]
    return [(sample.role, sample.part, said["message"], said["turns"]) for sample, said in samples]


def test_an_extended_reply_is_one_entry_and_a_rewritten_chat_keeps_its_place():
    async def run(self, params, **fields):
        reader, writer = self.chat("reader", "Read."), self.chat("writer", "Write.")
        await writer.reply(params, max_tokens=1)
        writer.extend(" and")
        await writer.reply(params)
        await reader.reply(params)
        writer.rewrite("Write again.")
        await writer.reply(params)

    assert spoken(run) == [("writer", 0, 1, [0, 1]), ("reader", 0, 1, [0]), ("writer", 1, 1, [0])]


def test_a_sample_of_ids_has_no_message_and_no_known_place():
    async def run(self, params, **fields):
        await self.chat("writer", "Write.").reply(params)
        ids = self.tokenizer.encode("2 + 2 =")
        self.add_sample(ids + (await self.generate(ids, params)).token_ids)

    assert spoken(run) == [("writer", 0, 1, [0]), ("assistant", 0, None, [0])]
