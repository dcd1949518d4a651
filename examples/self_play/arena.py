"""Self-play in any TextArena game for two players. It needs `pip install textarena`."""

import textarena

from agentsdk import Agent


class Arena(Agent):
    """Each seat is a role with one growing chat, which is told only what is new to it."""

    async def run(self, sampling_params, *, game: str, **fields) -> None:
        env = textarena.make(f"{game}-raw")  # no wrapper, or each observation repeats the history
        env.reset(num_players=2, seed=self.group_rng.randrange(2**31))
        chats, done = {}, False
        while not done:
            seat, events = env.get_observation()
            news = "\n".join(text for sender, text, _ in events if sender != seat)
            if seat in chats:
                chats[seat].add("user", news)
            else:
                chats[seat] = self.chat(f"player{seat}", news)
            # An empty reply from a full context is an invalid move, so the game still ends.
            done, _ = env.step((await chats[seat].reply(sampling_params)).text)
        rewards, details = env.close()
        for seat, chat in chats.items():
            chat.reward(rewards[seat])
            self.log(invalid_move=details[seat]["invalid_move"])
