"""One checkpointed layer of an 8B model's proportions on a long row: what tiling its MLP saves and costs."""

import dataclasses
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import peft
import torch
import transformers
from torch import Tensor, nn

from regraft.engine.kernels import tiling
from regraft.engine.kernels.logprobs import Request
from regraft.engine.probe import planner
from regraft.engine.scoring import scorer
from regraft.engine.scoring.batch import Batch
from regraft.tools.bench import precision
from regraft.tools.bench.isolation import Failed, Scale, isolated
from regraft.trials import gpu

WAYS = STOCK, WHOLE, TILED = "stock", "untiled", "tiled"
_VOCABULARY = 32  # so that the head takes no memory to speak of


@dataclass(frozen=True)
class Problem:
    lora: bool
    hidden: int
    tokens: int = 32768
    document: int = 128  # flash attention's memory does not depend on it, and a CPU's time does

    def model(self) -> nn.Module:
        heads = max(4, self.hidden // 128)
        config = transformers.Qwen3Config(
            vocab_size=_VOCABULARY,
            hidden_size=self.hidden,
            intermediate_size=3 * self.hidden,
            num_hidden_layers=1,
            num_attention_heads=heads,
            num_key_value_heads=heads // 4,
            head_dim=self.hidden // heads,
        )
        torch.manual_seed(0)
        with gpu.device():
            model: Any = transformers.Qwen3ForCausalLM(config).to(_dtype())
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.enable_input_require_grads()
        rank = max(2, self.hidden // 256)  # 16 at the 8B model's width
        # Random factors at the usual scale would swamp the weights, and rounding would decide the gradients.
        options = {"lora_alpha": rank / 32, "target_modules": "all-linear", "init_lora_weights": False}
        adapters = peft.LoraConfig(r=rank, **options)
        return (peft.get_peft_model(model, adapters) if self.lora else model).train()


def problems() -> list[Problem]:
    return [Problem(lora, 4096 if gpu.is_present() else 128) for lora in (True, False)]


def compare(problem: Problem) -> Iterator[dict[str, Any]]:
    """Each way's gradient is checked against stock's."""
    wanted = None
    for way in WAYS:
        result = {"way": way, **vars(problem)}
        try:
            seconds, added, gradient = isolated("memory", _measure, way, problem)
        except Failed as failure:
            yield result | {"error": str(failure)}
            continue
        wanted = gradient if way == STOCK else wanted
        error = None if wanted is None else float((gradient - wanted).norm() / wanted.norm())
        agree = None if error is None else error <= (0.05 if gpu.is_present() else 1e-3)
        seconds = seconds if gpu.is_present() else None  # an allocator that is weighed is slow
        yield result | {"seconds": seconds, "added_bytes": added, "gradient_error": error, "agree": agree}


def _measure(way: str, problem: Problem) -> tuple[float | None, int | None, Tensor]:
    model = problem.model()
    ids = torch.randint(_VOCABULARY, (problem.tokens // problem.document, problem.document)).to(gpu.device())
    with (
        mock.patch.dict(os.environ, REGRAFT_STRICT="1", REGRAFT_SPARE_MEMORY="0"),
        mock.patch.object(tiling, "LONG_ROW", math.inf if way == WHOLE else tiling.LONG_ROW),
    ):
        step = _step(model, way)
        step(ids if gpu.is_present() else ids[:2])  # compiles, checks kernels, and makes the gradients
        model.zero_grad(set_to_none=False)
        scale, start = Scale(), time.perf_counter()
        step(ids)
        gpu.synchronize()
        seconds, added = time.perf_counter() - start, scale.added()
    grads = (weight.grad for weight in model.parameters() if weight.grad is not None)
    return seconds, added, torch.cat([grad.flatten()[:4096].float().cpu() for grad in grads])


def _step(model: nn.Module, way: str) -> Callable[[Tensor], None]:
    def log_probs(ids: Tensor) -> Tensor:
        if way == STOCK:
            logits = model(input_ids=ids, use_cache=False).logits[:, :-1].float()
            return logits.log_softmax(-1).gather(2, ids[:, 1:, None])
        # As any layer but a model's last, which needs no checkpoint.
        plan = dataclasses.replace(planner.plan_for(model, ids.device), trims_last_layer=False)
        scored = (torch.arange(ids.shape[1], device=ids.device) > 0).expand_as(ids)
        return scorer.score(model, plan, Batch(ids, torch.ones_like(ids), scored), Request())["log_probs"]

    def step(ids: Tensor) -> None:
        with torch.autocast(ids.device.type, _dtype(), enabled=gpu.is_present()):
            loss = log_probs(ids).sum() / ids.shape[1]
        loss.backward()

    return step


def _dtype() -> torch.dtype:
    return getattr(torch, precision.half() if gpu.is_present() else "float32")
