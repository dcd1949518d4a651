"""Check and measure this machine's device, with no download.

    python benchmarks/device.py           # Qwen2.5-1.5B's shape in bfloat16
    python benchmarks/device.py --tiny    # a moment, on anything

A random model trains on groups that share a prompt, as a prefix tree and as padded batches of plain
transformers. Both have float32 weights, fused AdamW, clipping and the same tokens a pass, and take
logits only for the replies. The exit status is 1 if the tree's gradient is wrong.
"""

import argparse
import asyncio
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from synthetic import (
    LogprobLoss,
    make_sample,
    median_seconds,
    random_groups,
    random_model,
    run_config,
)

from agentsdk.config import DEFAULT_POLICY, Sampling
from agentsdk.engines.base import Request
from agentsdk.engines.embedded import EmbeddedEngine
from agentsdk.models.devices import Device, find_device
from agentsdk.records import Sample
from agentsdk_trainers.backends.transformers.local import LocalBackend
from agentsdk_trainers.backends.transformers.pack_model import PackModel
from agentsdk_trainers.packing.trees import build_packs

LR = 1e-6


@dataclass(frozen=True)
class Size:
    vocabulary: int = 151_936
    hidden: int = 1536
    intermediate: int = 8960
    layers: int = 28
    heads: int = 12
    groups: int = 8
    n: int = 8
    prompt: int = 1024
    reply: int = 256
    pack_tokens: int = 4096
    matrix: int = 8192


TINY = Size(512, 64, 128, 2, 4, groups=2, n=4, prompt=24, reply=4, pack_tokens=64, matrix=128)


class Padded:
    """The plain way: `generate`, then batches in which each sample carries its own prompt."""

    def __init__(self, model: Any, size: Size, device: Device) -> None:
        self.model, self.size, self.device = model, size, device
        self.optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0, fused=True)

    def backward(self, samples: list[Sample], dtype: torch.dtype = torch.bfloat16) -> None:
        ids, reply = self._tensor([sample.token_ids for sample in samples]), self.size.reply
        for batch in ids.split(max(1, self.size.pack_tokens // ids.shape[1])):
            with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
                logits = self.model(batch[:, :-1], logits_to_keep=reply, use_cache=False).logits
            targets = batch[:, -reply:, None]
            (-logits.log_softmax(-1, dtype=torch.float32).gather(2, targets).sum()).backward()

    def train(self, samples: list[Sample]) -> None:
        self.backward(samples)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self, prompts: list[list[int]]) -> None:
        ids = self._tensor(prompts)
        with torch.autocast(self.device.type, torch.bfloat16):
            output = self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=self.size.reply,
                do_sample=True,
                top_k=0,
            )
        replies = output[:, self.size.prompt :].tolist()
        self.train([make_sample(*pair) for pair in zip(prompts, replies, strict=True)])

    def _tensor(self, ids: list[list[int]]) -> torch.Tensor:
        return torch.tensor(ids, device=self.device.type)


class Tree:
    """The local back end and the embedded engine, on one copy of the weights."""

    def __init__(self, model: Any, size: Size, device: Device) -> None:
        config = run_config(trainer={"device": device.type, "dtype": "bfloat16"})
        (policies,) = config.bases()
        self.size, self.version = size, 0
        self.backend = LocalBackend(config, policies, model)
        self.engine = EmbeddedEngine(config, policies, model)

    def train(self, samples: list[Sample]) -> None:
        share = self.backend.shares_prefixes
        packs = build_packs(samples, {}, budget=self.size.pack_tokens, share=share)
        self.backend.update(DEFAULT_POLICY, packs, LogprobLoss(), LR)

    async def step(self, prompts: list[list[int]]) -> None:
        sampling = Sampling(max_tokens=self.size.reply)
        requests = [Request(prompt, sampling, seed) for seed, prompt in enumerate(prompts)]
        replies = await asyncio.gather(*map(self.engine.generate, requests))
        async with self.engine.asleep():
            self.train([make_sample(p, r.token_ids) for p, r in zip(prompts, replies, strict=True)])
        self.version += 1
        weights = self.backend.weights(DEFAULT_POLICY)
        await self.engine.update_weights(DEFAULT_POLICY, weights, self.version)


def check_gradients(model: Any, group: list[Sample], size: Size, device: Device) -> bool:
    padded = Padded(model, size, device)

    def tree_backward(samples: list[Sample], dtype: torch.dtype) -> None:
        packed = PackModel(model, device, dtype)
        with packed.running():
            for pack in build_packs(samples, {}, budget=size.pack_tokens):
                (-packed(pack).logprobs.sum()).backward()

    def gradient(backward: Callable[[list[Sample], torch.dtype], None], dtype: torch.dtype) -> Any:
        backward(group, dtype)
        gradients = [weight.grad for weight in model.parameters()]
        model.zero_grad()
        return gradients

    def error(gradients: list[torch.Tensor]) -> float:
        norm = torch.nn.utils.get_total_norm
        return float(norm([g.sub_(e) for g, e in zip(gradients, exact, strict=True)]) / norm(exact))

    exact = gradient(padded.backward, torch.float32)
    tree = error(gradient(tree_backward, torch.float32))
    rounded_tree = error(gradient(tree_backward, torch.bfloat16))
    rounded_padded = error(gradient(padded.backward, torch.bfloat16))
    right = tree < 1e-4 and rounded_tree < 2 * rounded_padded
    print(
        f"Gradient, relative distance from the padded one in float32: tree in float32 {tree:.1e}, "
        f"tree in bfloat16 {rounded_tree:.1e}, padded in bfloat16 {rounded_padded:.1e}: "
        f"{'right' if right else 'WRONG'}"
    )
    return right


def peak_flops(size: Size, device: Device, repeats: int) -> float:
    matrix = torch.randn(size.matrix, size.matrix, dtype=torch.bfloat16, device=device.type)
    (taken,) = median_seconds([lambda: [matrix @ matrix for _ in range(10)]], device, repeats)
    return 20 * size.matrix**3 / taken


def product_flops(model: Any, size: Size) -> dict[str, float]:
    """The products with weights that each way needs. Attention and recomputation do not count."""
    head = size.vocabulary * size.hidden
    body = sum(weight.numel() for weight in model.parameters()) - head
    replies = size.groups * size.n * size.reply
    forward = {
        way: 2 * (body * (prompts * size.prompt + replies) + head * replies)
        for way, prompts in (("tree", size.groups), ("padded", size.groups * size.n))
    }
    passes = {"training": 3, "whole step": 4}
    return {f"{job}, {way}": passes[job] * forward[way] for job in passes for way in forward}


def measure(model: Any, samples: list[Sample], size: Size, device: Device, repeats: int) -> None:
    prompts = [sample.token_ids[: size.prompt] for sample in samples]
    padded, tree = Padded(model, size, device), Tree(model, size, device)
    with asyncio.Runner() as loop:
        loop.run(tree.engine.__aenter__())
        works: list[Callable[[], object]] = [
            lambda: tree.train(samples),
            lambda: padded.train(samples),
            lambda: loop.run(tree.step(prompts)),
            lambda: padded.step(prompts),
        ]
        times = median_seconds(works, device, repeats)
        loop.run(tree.engine.__aexit__())
    peak, tokens = peak_flops(size, device, repeats), len(samples) * (size.prompt + size.reply)
    print(f"Peak: {peak / 1e12:.3g} TFLOP/s, measured on a square product in bfloat16")
    for (name, flops), taken in zip(product_flops(model, size).items(), times, strict=True):
        print(f"{name:18} {tokens / taken:10,.0f} tokens/s {flops / taken / peak:7.1%} of peak")
    training, step = times[1] / times[0], times[3] / times[2]
    print(f"Tree against padded: training {training:.2f}x, whole step {step:.2f}x")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a size that any CPU runs")
    parser.add_argument("--device", help="as trainer.device")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    size, device = TINY if options.tiny else Size(), find_device(options.device)
    if not device.accelerator and not options.tiny:
        parser.error("the full size needs an accelerator; add --tiny")
    model = random_model(
        device,
        vocab_size=size.vocabulary,
        hidden_size=size.hidden,
        intermediate_size=size.intermediate,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=2,
    )
    module = torch.get_device_module(device.type)
    name = module.get_device_name() if device.accelerator else device.type
    print(f"{name}, torch {torch.__version__}, {size}")
    samples = random_groups(size.groups, size.n, size.prompt, size.reply, size.vocabulary)
    if not check_gradients(model, samples[: size.n], size, device):
        return 1
    measure(model, samples, size, device, options.repeats)
    return 0


if __name__ == "__main__":
    sys.exit(main())
