"""The samples of one chat, and how its rewards reach them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from agentsdk.agent.grading import Components, Reward, as_components, present
from agentsdk.records import TOOL_COMPONENT, Sample

NOT_GIVEN: Any = object()


class Transcript:
    """The samples of one chat, and the rewards that are its own."""

    def __init__(self, chat_id: str, role: str, train: bool, samples: list[Sample]) -> None:
        self.id = chat_id
        self.role = role
        self.train = train
        self._samples = samples
        self._rewards: Components = {}
        self._tool_reward: float | None = None

    def reward(self, score: Reward = NOT_GIVEN, /, **components: float | None) -> None:
        """Set this chat's own rewards, which win over inherited ones of the same name.

        Args:
            score: A number, which is the component `reward`, or a dict of components.
            **components: Named components. None marks one as absent.

        Example:
            chat.reward(accuracy=1.0, format=0.0)
        """
        self._rewards |= given_components(score, components)


def given_components(score: Reward, components: Components) -> Components:
    return ({} if score is NOT_GIVEN else as_components(score)) | as_components(components)


def scored_samples(chat: Transcript, inherited: Sequence[Components]) -> Iterator[Sample]:
    """A later layer of rewards wins over an earlier one, and the chat's own win over all."""
    merged = {name: value for layer in (*inherited, chat._rewards) for name, value in layer.items()}
    rewards = present(merged)
    if chat._tool_reward is not None and (rewards or chat._tool_reward):
        rewards[TOOL_COMPONENT] = rewards.get(TOOL_COMPONENT, 0.0) + chat._tool_reward
    for sample in chat._samples:
        yield replace(sample, rewards=dict(rewards))
