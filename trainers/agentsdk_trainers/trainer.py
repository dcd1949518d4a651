"""Trains one policy: samples with advantages go in, optimizer steps on a back end come out.

`update_policy` cuts the rollouts into mini-batches, packs each, adds the old and the reference
logprobs, and takes the optimizer steps. The functions after the class turn their sums into metrics.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from agentsdk.common.log import logger
from agentsdk.config import DEFAULT_POLICY, Config
from agentsdk.errors import RunError
from agentsdk.records import Rollout, Sample, replace_sample
from agentsdk_trainers.algorithms.loss import SAMPLE_COLUMN, Objective, PolicyLoss, loss_weights
from agentsdk_trainers.algorithms.turns import has_advantage, token_advantages
from agentsdk_trainers.backends.base import Backend, Scores, sum_metrics
from agentsdk_trainers.backends.packing.pack import Floats
from agentsdk_trainers.backends.packing.trees import Packs, plan_packs
from agentsdk_trainers.backends.usage import Work
from agentsdk_trainers.learning_rate import peak_rate, rate_factor

_MAX_BAD_UPDATES = 3
_MEANS_BY_UPDATE = ("pg_loss", "kl_loss", "grad_norm", "expert_load_max", "experts_unused")


@dataclass(frozen=True, slots=True)
class _Update:
    """One optimizer step. `packs` holds only those of `samples` that have a loss."""

    samples: list[Sample]
    packs: Packs


class Trainer:
    """Scores samples with one policy and trains it. Every call blocks.

    Args:
        config: The run's config.
        backend: The back end that holds the policy's weights.
        policy: The name of the policy.
        loss: A policy loss, as `register_loss` takes it, in place of `algorithm.loss`.
        supervised: With `optim.lr = "auto"`, use the rate for SFT.

    Example:
        trainer = Trainer(config, open_backend(config, config.bases()[0]))
        assign_advantages(rollouts, config)
        metrics = trainer.update_policy(rollouts)
    """

    def __init__(
        self,
        config: Config,
        backend: Backend,
        policy: str = DEFAULT_POLICY,
        *,
        loss: PolicyLoss | None = None,
        supervised: bool = False,
    ) -> None:
        self.config = config
        self.backend = backend
        self.policy = policy
        self.version = 0
        """Counts the steps that changed the weights."""
        self._objective = Objective(config.algorithm, loss)
        self._supervised = supervised
        self._step = 0
        self._bad_updates = 0
        self.work = Work()
        """What the latest `update_policy` computed."""

    def compute_log_prob(
        self, samples: Sequence[Sample], *, entropy: bool = False, reference: bool = False
    ) -> list[Scores]:
        """Score each trained token at the temperature that sampled it, without gradients.

        Args:
            samples: The samples to score. The result has one `Scores` for each, in this order.
            entropy: Also compute the entropy at each token.
            reference: Use the model as first loaded in place of the current weights.

        Example:
            (scores,) = trainer.compute_log_prob([sample])
            print(scores.logprobs.sum())
        """
        empty = np.zeros(0, np.float32)
        results = [Scores(empty, empty if entropy else None)] * len(samples)
        packs = self._pack(samples, {})
        scored = self._score(packs, reference, entropy)
        for plan, scores in zip(packs.plans, scored, strict=True):
            for place, (start, end) in zip(plan.samples, pairwise(plan.offsets), strict=True):
                entropies = None if scores.entropy is None else scores.entropy[start:end]
                results[place] = Scores(scores.logprobs[start:end], entropies)
        return results

    def update_policy(
        self, rollouts: Sequence[Rollout], step: int | None = None
    ) -> dict[str, float]:
        """Train on this policy's samples that have an advantage; fill in their `loss_weight`.

        Args:
            rollouts: Whole groups. `algorithm.prompts_per_update` cuts them into mini-batches.
            step: The step, for the warm-up. By default the one after that of the last call.

        Returns:
            The `actor/*` and `train/*` metrics.

        Example:
            print(trainer.update_policy(rollouts)["actor/grad_norm"])
        """
        self.work = Work()
        self._step = self._step + 1 if step is None else step
        batches = [samples for samples in self._split(rollouts) if samples]
        names = sorted({name for samples in batches for s in samples for name in s.columns})
        updates = [self._prepare(samples, names) for samples in batches]
        live = [update for update in updates if update.packs]
        epochs = self.config.algorithm.epochs
        lr = self.learning_rate(self._step)
        # The first pass over the first update gives its own old logprobs.
        self._add_column("old", live if epochs > 1 else live[1:])
        if self.config.algorithm.kl_coef:
            self._add_column("reference", live)
        results = [self._take(update, lr) for _ in range(epochs) for update in live]
        taken = [result for result in results if result is not None]
        if taken:
            self.version += 1
        if live:
            losses = _averages(taken, self.config.trainer.routing_replay)
        else:
            losses = self._without_signal(updates)
        return {
            **losses,
            **_counts(updates),
            **_role_shares(updates),
            "actor/lr": lr,
            "actor/updates": len(taken),
            "actor/nonfinite_updates": len(results) - len(taken),
            "actor/version": self.version,
        }

    def learning_rate(self, step: int) -> float:
        """The policy's learning rate, with the warm-up and the decay applied.

        Args:
            step: The step, counted from 1.

        Example:
            rates = [trainer.learning_rate(step) for step in range(1, 11)]
        """
        peak = peak_rate(self.config, self.policy, supervised=self._supervised)
        return peak * rate_factor(self.config, step)

    def _split(self, rollouts: Sequence[Rollout]) -> list[list[Sample]]:
        """The samples of each optimizer step: whole groups, so that siblings stay together."""
        group_ids = dict.fromkeys(rollout.group_id for rollout in rollouts)
        size = self.config.algorithm.prompts_per_update or len(group_ids)
        update_of = {group_id: place // size for place, group_id in enumerate(group_ids)}
        updates: dict[int, list[Sample]] = defaultdict(list)
        for rollout in rollouts:
            updates[update_of[rollout.group_id]] += (
                sample
                for sample in rollout.samples
                if sample.policy == self.policy
                and sample.advantage is not None
                and sample.compact.logprobs
            )
        return [
            sorted(samples, key=lambda sample: (sample.rollout_id, sample.chat_id, sample.part))
            for samples in updates.values()
        ]

    def _prepare(self, samples: list[Sample], names: Sequence[str]) -> _Update:
        mode, max_tokens = self.config.algorithm.aggregation, self.config.sampling.max_tokens
        for sample, weight in zip(samples, loss_weights(samples, mode, max_tokens), strict=True):
            sample.loss_weight = weight
        skip = self._objective.zero_without_advantage
        run = [s for s in samples if not skip or has_advantage(s)]
        # These are views and numbers, so nothing is copied before its pack is built.
        columns: dict[str, Sequence[ArrayLike]] = {
            "advantage": [token_advantages(s) for s in run],
            "weight": [float(s.loss_weight or 0.0) for s in run],
            "engine": [np.asarray(s.compact.logprobs) for s in run],
            **{SAMPLE_COLUMN + name: [_column(s, name) for s in run] for name in names},
        }
        return _Update(samples, self._pack(run, columns))

    def _pack(self, samples: Sequence[Sample], columns: Mapping[str, Sequence[ArrayLike]]) -> Packs:
        share = self.config.trainer.share_prefixes and self.backend.shares_prefixes
        budget = self.config.trainer.tokens_per_pack
        # Another policy's experts, as a teacher would get them, mean nothing to this one.
        replayed = self.policy if self.config.trainer.routing_replay else None
        samples = [
            s if s.routing is None or s.policy == replayed else replace_sample(s, routing=None)
            for s in samples
        ]
        return plan_packs(samples, columns, budget=budget, share=share)

    def _score(self, packs: Packs, reference: bool, entropy: bool = False) -> list[Scores]:
        if reference:  # another model, which chooses its own experts
            packs = Packs([replace(plan, routed=False) for plan in packs.plans])
        self.work.add(packs, passes=1)
        return self.backend.score(self.policy, packs, reference=reference, entropy=entropy)

    def _add_column(self, name: str, updates: Sequence[_Update]) -> None:
        plans = [plan for update in updates for plan in update.packs.plans]
        if plans:
            scored = self._score(Packs(plans), reference=name == "reference")
            for plan, scores in zip(plans, scored, strict=True):
                plan.columns[name] = scores.logprobs

    def _take(self, update: _Update, lr: float) -> dict[str, float] | None:
        """The sums of one optimizer step, or None if the back end refused its gradient."""
        # A backward pass costs two forward passes, or one where the model's weights are frozen.
        is_adapter = self.config.all_policies()[self.policy].lora is not None
        self.work.add(update.packs, passes=2 if is_adapter else 3)
        sums = self.backend.update(self.policy, update.packs, self._objective, lr)
        if math.isfinite(sums["grad_norm"]):
            self._bad_updates = 0
            return sums | {
                "tokens": sum(len(sample.compact.logprobs) for sample in update.samples),
                "tokens_run": sum(plan.offsets[-1] for plan in update.packs.plans),
            }
        self._bad_updates += 1
        if self._bad_updates >= _MAX_BAD_UPDATES:
            raise RunError(
                f"The gradient of policy {self.policy!r} was not finite in {_MAX_BAD_UPDATES} "
                "updates in a row; all were skipped. Look for huge rewards, or lower optim.lr."
            )
        logger.warning("The gradient of policy %r is not finite: update skipped.", self.policy)
        return None

    def _without_signal(self, updates: Sequence[_Update]) -> dict[str, float]:
        """The loss is identically zero. A few samples still show whether the engine agrees."""
        zeros = ("pg_loss", "pg_clipfrac", "pg_clipfrac_lower", "ppo_kl", "grad_norm")
        metrics = {f"actor/{name}": 0.0 for name in zeros}
        samples = [sample for update in updates for sample in update.samples][:2]
        if samples:
            own = np.concatenate([scores.logprobs for scores in self.compute_log_prob(samples)])
            gaps = np.abs(own - np.concatenate([sample.compact.logprobs for sample in samples]))
            if not np.isnan(gaps).all():
                metrics["rollout/logprob_gap"] = float(np.nanmean(gaps))
        return metrics


def _column(sample: Sample, name: str) -> Floats:
    return np.array(sample.columns.get(name, [math.nan] * len(sample.compact.logprobs)), np.float32)


def _averages(results: Sequence[dict[str, float]], replays: bool) -> dict[str, float]:
    """Average the losses and the gradient's norm over updates, and other metrics over tokens."""
    sums = sum_metrics(results)
    tokens = sums.pop("tokens", 0)
    tokens_run = sums.pop("tokens_run", 0)
    known, gap = sums.pop("known", 0), sums.pop("gap", 0)
    routed, replayed, overruled = (sums.pop(n, 0) for n in ("routed", "replayed", "overruled"))
    # A skipped token is known not to be clipped; its other metrics were never computed.
    divisors = dict.fromkeys(_MEANS_BY_UPDATE, float(len(results)))
    divisors |= {"pg_clipfrac": tokens, "pg_clipfrac_lower": tokens}
    metrics = {f"actor/{name}": sums[name] / divisors.get(name, tokens_run) for name in sums}
    if routed and replays:
        metrics["rollout/unknown_routing"] = 1 - replayed / routed
    if replayed:
        metrics["rollout/routing_disagreement"] = overruled / replayed
    if known:
        metrics["rollout/logprob_gap"] = gap / known
    return metrics


def _counts(updates: Sequence[_Update]) -> dict[str, float]:
    samples = [sample for update in updates for sample in update.samples]
    plans = [plan for update in updates for plan in update.packs.plans]
    counts: dict[str, float] = {
        "train/samples": len(samples),
        "train/samples_skipped": len(samples) - sum(len(plan.samples) for plan in plans),
        "train/tokens": sum(len(sample.compact.token_ids) for sample in samples),
        "train/tokens_run": sum(plan.nodes for plan in plans),
    }
    conflicts = [plan.routing_conflicts for plan in plans if plan.routed]
    if conflicts:
        counts["train/routing_conflicts"] = sum(conflicts)
    return counts


def _role_shares(updates: Sequence[_Update]) -> dict[str, float]:
    """Each role's part of the loss weight. A role that writes most can capture a shared policy."""
    weights: dict[str, float] = defaultdict(float)
    for sample in (sample for update in updates for sample in update.samples):
        weights[sample.role] += (sample.loss_weight or 0.0) * len(sample.compact.logprobs)
    return {f"train/loss_share/{role}": w / sum(weights.values()) for role, w in weights.items()}
