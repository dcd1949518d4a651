"""A chat's rewards, turn by turn."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from agentsdk.common.seeds import derive_seed
from agentsdk.config import AlgorithmConfig
from agentsdk.errors import RunError
from agentsdk.records import TURN_COMPONENT, Baseline, Sample, trained_by_turn
from agentsdk_trainers.algorithms.scoring import ScoredChat

ADVANTAGE_COLUMN = "advantage"
DIGITS = 12  # equal returns, summed in another order, must still give no signal


@dataclass(frozen=True, slots=True)
class ScoredTurn:
    """A reply with tokens to train: `sample.turns[place]`."""

    chat: ScoredChat
    sample: Sample
    place: int
    number: int
    """Counts the chat's replies from 1, with those that a fork inherited from the same role."""
    reward: float
    """Weighted. The last reply also has the rest of the chat's total."""
    return_to_go: float
    """Its reward and the later ones, discounted by `algorithm.gamma`."""
    outcome_discount: float
    """The share of the chat's outcome that reaches `return_to_go`."""

    @property
    def tokens(self) -> int:
        turn = self.sample.turns[self.place]
        return sum(self.sample.compact.loss_mask[turn.start : turn.end])

    @property
    def state(self) -> str:
        """`Turn.state`, or else a digest of the tokens between the reply before and this one."""
        turns = self.sample.turns
        turn = turns[self.place]
        start = turns[self.place - 1].end if self.place else 0
        if turn.state:
            return turn.state
        ids = self.sample.compact.token_ids[start : turn.start]
        images = [s.image.hash for s in self.sample.images if start <= s.offset < turn.start]
        return f"{derive_seed(*ids, *images):x}"

    def record(self, baseline: Baseline) -> None:
        self.sample.turns[self.place] = replace(self.sample.turns[self.place], baseline=baseline)


def score_turns(chat: ScoredChat, config: AlgorithmConfig) -> list[ScoredTurn]:
    """The chat's trained replies. The reward of an untrained one counts in earlier returns."""
    places = [(sample, place) for sample in chat.samples for place in range(len(sample.turns))]
    if chat.rollout.status != "ok":
        weight = 0.0  # a failed rollout has `failure_reward` and nothing else
    elif config.reward_weights:
        weight = config.reward_weights.get(TURN_COMPONENT, 0.0)
    else:
        weight = 1.0
    rewards = [weight * (sample.turns[place].reward or 0.0) for sample, place in places]
    rewards[-1] = chat.total - sum(rewards[:-1])  # the last reply also gets the outcome
    returns = _discounted_returns(rewards, config.gamma)
    first_number = chat.samples[0].inherited_replies + 1
    turns = (
        ScoredTurn(
            chat,
            sample,
            place,
            number=first_number + t,
            reward=rewards[t],
            return_to_go=returns[t],
            outcome_discount=config.gamma ** (len(places) - 1 - t),
        )
        for t, (sample, place) in enumerate(places)
    )
    return [turn for turn in turns if turn.tokens]


def _discounted_returns(rewards: list[float], gamma: float) -> list[float]:
    returns = []
    later = 0.0
    for reward in reversed(rewards):
        later = reward + gamma * later
        returns.append(round(later, DIGITS))
    return returns[::-1]


def token_advantages(sample: Sample) -> NDArray[np.float64] | float:
    """The advantage of each trained token, or the one that all of them have."""
    advantage = float(sample.advantage or 0.0)
    column = sample.columns.get(ADVANTAGE_COLUMN)
    if column is None:
        return advantage
    if not np.isclose(np.mean(column), advantage, atol=1e-4):
        raise RunError(
            f"A sample of {sample.role!r} has the `advantage` {advantage:.4g}, which is not the "
            'mean of its columns["advantage"]. To train on the one number, remove that column. '
            "To train on the column, set `advantage` to its mean."
        )
    return np.asarray(column, np.float64)


def has_advantage(sample: Sample) -> bool:
    """Whether that of any trained token is not 0."""
    return bool(len(sample.compact.logprobs) and np.count_nonzero(token_advantages(sample)))


def set_advantages(sample: Sample, by_token: ArrayLike) -> None:
    """Store the mean on the sample and on each turn, and the values too if they differ.

    A single value holds for all tokens.
    """
    values = np.asarray(by_token, np.float64)
    counts = trained_by_turn(sample)
    if len(values) > 1 and (values != values[0]).any():
        sample.advantage = _mean(values)
        sample.columns[ADVANTAGE_COLUMN] = values.tolist()
        means = [_mean(part) for part in np.split(values, np.cumsum(counts, dtype=int))]
    else:
        sample.advantage = float(values[0]) + 0.0 if len(values) else None  # never -0.0
        sample.columns.pop(ADVANTAGE_COLUMN, None)
        means = [sample.advantage if count else None for count in counts]
    pairs = zip(sample.turns, means, strict=False)
    sample.turns = [replace(turn, advantage=mean) for turn, mean in pairs]


def _mean(values: np.ndarray) -> float | None:
    """The mean, taken around the first value so that it is exact where all are equal."""
    return float(values[0] + np.mean(values - values[0])) if len(values) else None
