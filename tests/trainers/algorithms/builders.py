"""Rollouts with chosen rewards and lengths, and a small model behind the back-end seam."""

import json
import math
from pathlib import Path

import torch
from torch import nn

from agentsdk.config import Config
from agentsdk.records import Rollout, Sample, Turn
from agentsdk_trainers import assign_advantages
from agentsdk_trainers.backends.base import Scores


def reference(name):
    """What verl computes for random inputs."""
    lines = (Path(__file__).parent / "reference" / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def configure(model="none", **sections):
    return Config(model=model, data={"train": "none"}, **sections)


def chat(reward, role="solver", length=2, policy="default", **fields):
    """A sample. Its ids are filled in by `rollouts`."""
    rewards = reward if isinstance(reward, dict) else {} if reward is None else {"reward": reward}
    ids = [1, 2] + [3 + (7 * i + length + len(role)) % 5 for i in range(length)]
    sample = Sample(
        *("", "", role, policy, ids, [0, 0] + [1] * length, [math.nan] * length, [0] * length),
        turns=[Turn(2, len(ids), 1.0, "stop")],
        rewards=rewards,
    )
    for name, value in fields.items():
        setattr(sample, name, value)
    return sample


def rollouts(*outcomes, group=0):
    """One group. An outcome is a reward, a sample or a list of siblings."""
    made = []
    for repeat, outcome in enumerate(outcomes):
        samples = outcome if isinstance(outcome, list) else [outcome]
        samples = [sample if isinstance(sample, Sample) else chat(sample) for sample in samples]
        for place, sample in enumerate(samples):
            sample.rollout_id = f"{group}-{repeat}"
            sample.chat_id = sample.chat_id or str(place)
        made.append(Rollout(f"{group}-{repeat}", str(group), 0, 1, "ok", samples=samples))
    return made


def samples_of(batch):
    return [sample for rollout in batch for sample in rollout.samples]


def advantages(batch, **algorithm):
    assign_advantages(batch, configure(algorithm=algorithm))
    return [sample.advantage for sample in samples_of(batch)]


class RunningMean(nn.Module):
    """A causal model: the next token follows from the mean embedding of the prefix."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(300, 8), nn.Linear(8, 300)

    def forward(self, ids, sees):
        return self.head(torch.tanh(sees @ self.embed(ids) / sees.sum(1, keepdim=True)))

    def logits(self, ids):
        return self(ids, torch.ones(len(ids), len(ids)).tril())


class SmallBackend:
    """The least that the trainer needs, with plain gradient descent."""

    shares_prefixes = True

    def __init__(self):
        self.model, self.reference = RunningMean(), RunningMean()
        self.optimizer = torch.optim.SGD(self.model.parameters())
        self.scored, self.updates = [], []

    def _run(self, model, pack):
        nodes = torch.arange(len(pack.tokens))
        sees = (nodes <= nodes[:, None]) & (nodes[:, None] < torch.tensor(pack.ends))
        logits = model(torch.tensor(pack.tokens), sees.float())[pack.sources]
        logprobs = (logits / torch.tensor(pack.temperatures)[:, None]).log_softmax(-1)
        chosen = logprobs[torch.arange(len(logits)), pack.targets]
        return chosen, -(logprobs.exp() * logprobs).sum(-1)

    @torch.no_grad()
    def score(self, policy, packs, *, reference=False, entropy=False):
        self.scored.append("reference" if reference else "policy")
        runs = [self._run(self.reference if reference else self.model, pack) for pack in packs]
        return [Scores(own.numpy(), spread.numpy() if entropy else None) for own, spread in runs]

    def update(self, policy, packs, loss, lr):
        self.updates.append(packs)
        self.optimizer.zero_grad()
        sums = {}
        for pack in packs:
            logprobs, entropy = self._run(self.model, pack)
            value, metrics = loss(pack, logprobs, entropy if loss.needs_entropy else None)
            value.backward()
            sums = {name: sums.get(name, 0) + figure for name, figure in metrics.items()}
        norm = nn.utils.get_total_norm([weight.grad for weight in self.model.parameters()]).item()
        if math.isfinite(norm):
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()
        return sums | {"grad_norm": norm}
