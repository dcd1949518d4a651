"""Checks of the trainer. Each says what it found, or raises."""

import time

import torch
from torch import Tensor

from agentsdk.config import DEFAULT_POLICY
from agentsdk.errors import RunError
from agentsdk.policies.pretrained import load_architecture
from agentsdk.runtime.models.devices import HOST
from agentsdk.runtime.models.loading import load_model
from agentsdk_trainers.backends.packing.kernels import checked_kernels
from agentsdk_trainers.backends.packing.libraries import find_library
from agentsdk_trainers.device_check.speed import padded_backward, padded_batches
from agentsdk_trainers.device_check.workload import GROUP, Workload

_LEARNING_RATE, _LEARNING_STEPS = 1e-6, 10
"""All the steps together move a typical weight by far less than bfloat16 can show."""
_LEARNING_TOLERANCE = 0.2


def check_kernels(work: Workload) -> str:
    architecture = load_architecture(work.model_group.first)
    verdicts = checked_kernels(architecture, work.device, work.dtype).verdicts
    lines = [f"{name}: {why or 'equals the plain path'}" for name, why in verdicts.items()]
    if work.device.kernel_library and not find_library(work.device, work.dtype):
        lines.append(
            f"{work.device.kernel_library} is not installed, so norms and MLPs are unfused"
        )
    report = "\n  ".join(["", *lines]) if lines else "this device has no fused ones"
    if any(verdicts.values()):
        raise RunError(f"Training will use the plain path for those that fail.{report}")
    return report


def check_gradient(work: Workload, weights: str = "") -> str:
    """Rounding may put the tree's gradient twice as far from the exact one as transformers' is.

    Only the weights whose names contain `weights` are compared.
    """
    exact = _padded_gradient(work, torch.float32)
    names = [name for name in exact if weights in name]

    def distance(gradient: dict[str, Tensor]) -> float:
        errors = torch.stack([gradient[name].float().dist(exact[name]) for name in names])
        norms = torch.stack([exact[name].norm() for name in names])
        return float(errors.norm() / norms.norm())

    ours = distance(_tree_gradient(work))
    theirs = distance(_padded_gradient(work, work.dtype))
    report = (
        f"relative distance from padded transformers in float32: {ours:.1e} for the prefix tree, "
        f"{theirs:.1e} for padded transformers in {work.dtype}"
    )
    if not ours <= max(2 * theirs, 1e-3):
        raise RunError(f"The prefix tree's gradient is wrong. Its {report}")
    return report


def _padded_gradient(work: Workload, dtype: torch.dtype) -> dict[str, Tensor]:
    model = load_model(work.model_group, work.device, dtype, seed=0)
    for batch in padded_batches(work, work.samples[:GROUP]):
        padded_backward(model, batch, work.size.reply_tokens)
    return {name: w.grad for name, w in model.named_parameters() if w.grad is not None}


def _tree_gradient(work: Workload) -> dict[str, Tensor]:
    """The gradient of a real update, caught before the back end frees it."""
    gradient: dict[str, Tensor] = {}
    with work.with_keys({"optim.max_grad_norm": 1e30}).backend() as backend:
        if not backend.shares_prefixes:
            raise RunError(
                "A prefix tree fails its check at start, so training would share no prefixes. "
                "The warning above says why."
            )
        assert backend.model is not None
        names = {weight: name for name, weight in backend.model.named_parameters()}

        def keep(weight: torch.nn.Parameter) -> None:
            assert weight.grad is not None
            gradient[names[weight]] = weight.grad

        hooks = [weight.register_post_accumulate_grad_hook(keep) for weight in names]
        work.step(backend, groups=1)
        for hook in hooks:
            hook.remove()
    return gradient


def check_learning(work: Workload) -> str:
    """Updates that are smaller than bfloat16's rounding must add up as they do in float32."""
    plain = work.with_keys({"trainer.dtype": "float32", "trainer.fused_kernels": False})
    expected = _loss_drop(plain)
    found = _loss_drop(work.with_keys({"trainer.dtype": "bfloat16"}))
    report = (
        f"{_LEARNING_STEPS} steps at a rate of {_LEARNING_RATE:g} lower the loss by {found:.4f} in "
        f"bfloat16, which is {found / expected:.0%} of the {expected:.4f} in float32"
    )
    if not abs(found / expected - 1) <= _LEARNING_TOLERANCE:
        raise RunError(f"bfloat16 does not learn as float32 does: {report}")
    return report


def _loss_drop(work: Workload) -> float:
    with work.backend() as backend:

        def loss() -> float:
            [scores] = backend.score(DEFAULT_POLICY, work.packs(groups=1))
            return -float(scores.logprobs.mean())

        before = loss()
        for _ in range(_LEARNING_STEPS):
            work.step(backend, groups=1, lr=_LEARNING_RATE)
        return before - loss()


def check_checkpoint(work: Workload) -> str:
    with work.backend() as backend:

        def fingerprint() -> list[float]:
            tensors = backend.weights(DEFAULT_POLICY).stream()
            return [tensor.to(HOST.type).double().sum().item() for _, tensor in tensors]

        work.step(backend, groups=1)
        saved = fingerprint()
        began = time.perf_counter()
        backend.save(work.config.out / "checkpoint")
        seconds = time.perf_counter() - began
        work.step(backend, groups=1)
        moved = fingerprint()
        backend.load(work.config.out / "checkpoint")
        if moved == saved or fingerprint() != saved:
            raise RunError("A step did not move the weights, or loading did not bring them back.")
    return f"saved in {seconds:.1f} s, and loaded with the same weights"
