"""A sample holds arrays, and whoever reads its fields gets real lists."""

import copy
import dataclasses
import json
import math
import pickle
from array import array

import numpy as np
import pytest

from agentsdk import Agent, Sample
from agentsdk.arrays import float_array, int_array, mask_array
from agentsdk.policies.routing import RoutingLog
from agentsdk.records import Compact, Turn, replace_sample
from agentsdk.testing import run_agent

LISTS = {
    "token_ids": [7, 70_000, 2**31 - 1, 7],
    "loss_mask": [0, 1, 1, 1],
    "logprobs": [-0.1, -1e-300, -2.5],
    "versions": [3, 3, 4],
}


def from_lists():
    turns = [Turn(1, 4, 0.7, "stop")]
    return Sample("rollout", "chat", "role", "default", **copy.deepcopy(LISTS), turns=turns)


def from_arrays():
    sample = from_lists()
    makers = (int_array, mask_array, float_array, int_array)
    sample.compact = Compact(*(make(v) for make, v in zip(makers, LISTS.values(), strict=True)))
    return sample


def holds_arrays(sample):
    return all(isinstance(values, array) for values in sample.compact)


@pytest.mark.parametrize("name", LISTS)
def test_a_field_reads_as_a_real_list_of_the_same_values(name):
    values = getattr(from_arrays(), name)

    assert type(values) is list
    assert json.dumps(values) == json.dumps(LISTS[name])


def test_the_dataclass_functions_see_lists():
    assert from_arrays() == from_lists()
    assert repr(from_arrays()) == repr(from_lists())
    assert dataclasses.asdict(from_arrays()) == dataclasses.asdict(from_lists())
    assert dataclasses.replace(from_arrays(), part=1) == dataclasses.replace(from_lists(), part=1)
    assert from_arrays().temperatures == [0.7] * 3


def test_a_change_to_a_list_counts_even_long_after_it_was_read():
    sample = from_arrays()
    mask = sample.loss_mask
    assert list(sample.compact.loss_mask) == [0, 1, 1, 1]

    mask[1] = 0
    sample.logprobs = sample.logprobs[1:]
    sample.token_ids += [9]

    assert list(sample.compact.loss_mask) == [0, 0, 1, 1]
    assert list(sample.compact.logprobs) == [-1e-300, -2.5]
    assert list(sample.compact.token_ids) == [*LISTS["token_ids"], 9]


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, replace_sample, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copy_keeps_the_arrays(duplicate):
    sample = from_arrays()
    copied = duplicate(sample)

    assert holds_arrays(sample)
    assert holds_arrays(copied)
    assert copied == from_lists()


@dataclasses.dataclass
class RatedSample(Sample):
    rating: int = 0


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copy_of_a_subclass_keeps_its_own_fields(duplicate):
    sample = RatedSample("rollout", "chat", "role", "default", **LISTS, turns=[], rating=5)

    assert duplicate(sample) == sample


def test_an_unknown_logprob_stays_unknown():
    assert math.isnan(float_array([math.nan])[0])


def test_a_chat_gives_arrays_and_a_script_reads_its_prompt_as_a_list():
    class Twice(Agent):
        async def run(self, sampling_params, **fields):
            chat = self.chat("solver", "One?")
            await chat.reply(sampling_params)
            chat.add("user", "Two?")
            await chat.reply(sampling_params)

        async def score_group(self, sampling_params, rollouts, **fields):
            return [float(holds_arrays(rollout.samples[0])) for rollout in rollouts]

    prompts = []
    rollout = run_agent(Twice, {}, lambda prompt, request: prompts.append(request.token_ids) or "A")

    (sample,) = rollout.samples
    assert rollout.rewards == {"reward": 1.0}
    assert prompts == [sample.token_ids[: turn.start] for turn in sample.turns]


def test_a_list_that_score_group_changes_stays_changed():
    class Masking(Agent):
        async def run(self, sampling_params, **fields):
            await self.chat("solver", "One?").reply(sampling_params)

        async def score_group(self, sampling_params, rollouts, **fields):
            (sample,) = rollouts[0].samples
            sample.loss_mask[-1] = 0
            del sample.logprobs[-1], sample.versions[-1]
            return [1.0]

    (sample,) = run_agent(Masking, {}, "A").samples

    assert (sample.loss_mask[-2:], sample.logprobs, sample.versions) == ([1, 0], [-1.0], [0])


def test_routing_grows_without_changing_what_was_given_out():
    rng = np.random.default_rng(0)
    parts = [rng.integers(99, size=(rows, 2, 2)).astype(np.int8) for rows in (5, 1, 0, 2, 30, 1)]
    parts.append(np.full((1, 2, 2), 300, np.int16))
    log, tables = RoutingLog(), []
    for part in parts:
        log.add(part)
        log.add(None)
        tables.append(log.table)

    for count, table in enumerate(tables, 1):
        np.testing.assert_array_equal(table, np.concatenate(parts[:count]))
    assert np.shares_memory(tables[1], tables[3])
