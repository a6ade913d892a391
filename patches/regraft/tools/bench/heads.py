"""The LM head alone, from hidden states to a loss and back: regraft's against the others that run here."""

import importlib
import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from regraft.engine.kernels.logprobs import LogitTransform, Request
from regraft.engine.scoring.lm_head import LogProbHead
from regraft.tools.bench import precision
from regraft.tools.bench.isolation import Failed, Scale, isolated
from regraft.trials import gpu

_BETA = 0.1


@dataclass(frozen=True)
class Problem:
    loss: str  # "grpo" or "dpo"; neither has a reference model, and no token is padding
    trained: bool  # whether the head's weight gets a gradient
    rows: int
    length: int
    hidden: int
    vocabulary: int

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        device, dtype = gpu.device(), getattr(torch, precision.half() if gpu.is_present() else "float32")
        torch.manual_seed(0)
        hidden = torch.randn(self.rows, self.length, self.hidden, device=device, dtype=dtype)
        weight = torch.randn(self.vocabulary, self.hidden, device=device, dtype=dtype).div_(self.hidden**0.5)
        targets = torch.randint(self.vocabulary, (self.rows, self.length), device=device)
        return hidden.requires_grad_(), weight.requires_grad_(self.trained), targets


def problems() -> list[Problem]:
    shape = (8, 1024, 896, 151936) if gpu.is_present() else (4, 64, 256, 49152)
    return [
        Problem(loss, trained, *shape) for loss, trained in (("grpo", False), ("grpo", True), ("dpo", False))
    ]


def compare(problem: Problem) -> Iterator[dict[str, Any]]:
    """Each contender's gradient is checked against that of the full logits."""
    wanted = None
    for name in _CONTENDERS:
        result = {"head": name, **vars(problem)}
        try:
            seconds, added, gradient = isolated("time", _measure, name, problem, 5 if gpu.is_present() else 2)
            if not gpu.is_present():
                added = isolated("memory", _measure, name, problem, 1)[1]
        except Failed as failure:
            yield result | {"error": str(failure)}
            continue
        wanted = gradient if name == "full logits" else wanted
        error = None if wanted is None else float((gradient - wanted).norm() / wanted.norm())
        agree = None if error is None else error <= (0.05 if gpu.is_present() else 1e-3)
        yield result | {"seconds": seconds, "added_bytes": added, "gradient_error": error, "agree": agree}


def _measure(name: str, problem: Problem, times: int) -> tuple[float, int | None, Tensor]:
    hidden, weight, targets = problem.tensors()
    loss_scale = targets.numel() if hidden.dtype == torch.float16 else 1  # or the gradients would underflow

    def once() -> float:
        hidden.grad = weight.grad = None
        gpu.synchronize()
        start = time.perf_counter()
        (loss_scale * _CONTENDERS[name](problem.loss, hidden, weight, targets)).backward()
        gpu.synchronize()
        return time.perf_counter() - start

    with mock.patch.dict(os.environ, REGRAFT_STRICT="1"):  # a fallback's time would not be regraft's
        once()  # compiles, and checks kernels
    hidden.grad = weight.grad = None
    scale = Scale()
    seconds = statistics.median(once() for _ in range(times))
    added = scale.added()
    assert hidden.grad is not None
    return seconds, added, hidden.grad.float().cpu()


def _advantages(targets: Tensor) -> Tensor:
    return torch.linspace(-1, 1, len(targets), device=targets.device)


def _loss(kind: str, log_probs: Tensor, targets: Tensor) -> Tensor:
    log_probs = log_probs.reshape(targets.shape)
    if kind == "grpo":
        return -((log_probs - log_probs.detach()).exp() * _advantages(targets)[:, None]).mean()
    chosen, rejected = log_probs.sum(1).chunk(2)
    return -torch.nn.functional.logsigmoid(_BETA * (chosen - rejected)).mean()


def _full_logits(kind: str, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    logits = (hidden.flatten(0, 1) @ weight.T).float()
    return _loss(
        kind, -torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="none"), targets
    )


def _trl(kind: str, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The function that `add_fused_lm_head` calls, with the arguments that it passes."""
    utilities = importlib.import_module("trl.trainer.utils")
    if not hasattr(utilities, "add_fused_lm_head"):
        raise LookupError("this release of TRL has no fused head")
    settings = 1.0, utilities._CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("log_probs",)
    outputs = utilities._ChunkedLogProbFunction.apply(
        hidden.flatten(0, 1), weight, None, targets.flatten(), *settings
    )
    return _loss(kind, outputs[0], targets)


def _liger(kind: str, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    losses = importlib.import_module("liger_kernel.chunked_loss")
    options = {"use_ref_model": False, "compiled": gpu.is_present()}  # on a CPU, compiling takes minutes
    if kind == "dpo":
        return losses.LigerFusedLinearDPOLoss(beta=_BETA, **options)(weight, hidden, targets)[0]
    loss = losses.LigerFusedLinearGRPOLoss(beta=0.0, loss_type="bnpo", **options)
    return loss(hidden, weight, targets, torch.ones_like(targets), _advantages(targets))[0]


def _regraft(kind: str, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    head = LogProbHead(targets.flatten(), Request(), LogitTransform(), vocabulary=len(weight))
    return _loss(kind, head.linear(hidden.flatten(0, 1), weight, None).differentiable[:, 0], targets)


_CONTENDERS: dict[str, Callable[[str, Tensor, Tensor, Tensor], Tensor]] = {
    "full logits": _full_logits,
    "trl": _trl,
    "liger": _liger,
    "regraft": _regraft,
}
