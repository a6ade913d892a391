"""One program reads a row of logits, then overwrites it with its gradient."""

# mypy: allow-untyped-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.engine.kernels.logprobs import LogitTransform, Request

# 512 threads with two 16-byte loads each: an H100's multiprocessor holds two such programs or more,
# which keeps 32 KiB in flight on each, about twice what its share of the memory bandwidth needs.
BLOCK = 8192
WARPS = 16


@triton.jit
def _transformed(rows, inner, outer, CAPPED: tl.constexpr):
    """The logits, and their derivative by the head's output."""
    logits = rows.to(tl.float32) * inner
    if CAPPED:
        decay = tl.exp(-2.0 * tl.abs(logits))
        tanh = (1.0 - decay) / (1.0 + decay)
        return tl.where(logits < 0, -tanh, tanh) * outer, (1.0 - tanh * tanh) * (inner * outer)
    else:
        return logits, inner


@triton.jit
def logprobs_kernel(
    rows,  # [tokens, VOCABULARY]
    targets,  # [tokens]
    outputs,  # [tokens, 6]
    top_tokens,  # [tokens]
    grad_log_probs,  # [tokens]
    grad_entropy,  # [tokens]
    inner,
    outer,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPPED: tl.constexpr,
    ENTROPY: tl.constexpr,
    MEAN: tl.constexpr,
    SQUARES: tl.constexpr,
    TOP_TOKEN: tl.constexpr,
    GRADIENT: tl.constexpr,
    ENTROPY_GRADIENT: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    rows += row * VOCABULARY
    target = tl.load(targets + row)
    known = (target >= 0) & (target < VOCABULARY)
    picked, _ = _transformed(tl.load(rows + target, mask=known, other=0.0), inner, outer, CAPPED)
    picked = tl.where(known, picked, float("nan"))

    # Sums over exp(logit - top), rescaled when the top rises. It starts finite: a row may open with -inf.
    top = tl.full((), -1e30, tl.float32)
    top_token = tl.full((), 0, tl.int32)
    total = tl.full((), 0.0, tl.float32)
    weighted = tl.full((), 0.0, tl.float32)
    squares = tl.full((), 0.0, tl.float32)
    logit_sum = tl.full((), 0.0, tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < VOCABULARY
        logits = _transformed(tl.load(rows + columns, mask=inside, other=0.0), inner, outer, CAPPED)[0]
        if MEAN:
            logit_sum += tl.sum(logits)
        logits = tl.where(inside, logits, float("-inf"))
        highest = tl.max(logits)
        if TOP_TOKEN:
            first = tl.min(tl.where(logits == highest, columns, VOCABULARY))
            top_token = tl.where(highest > top, first, top_token)
        highest = tl.maximum(top, highest)
        shrink = tl.exp(top - highest)
        weights = tl.exp(logits - highest)
        if ENTROPY:
            terms = weights * tl.where(weights > 0, logits - highest, 0.0)
            weighted = shrink * (weighted + (top - highest) * total) + tl.sum(terms)
        if SQUARES:
            squares = shrink * shrink * squares + tl.sum(weights * weights)
        total = shrink * total + tl.sum(weights)
        top = highest

    log_total = tl.log(total)
    entropy = log_total - weighted / total
    outputs += row * 6
    tl.store(outputs, picked - top - log_total)
    tl.store(outputs + 1, top + log_total)
    tl.store(outputs + 2, tl.where(top_token == target, 1.0, 0.0))
    if ENTROPY:
        tl.store(outputs + 3, entropy)
    if MEAN:
        tl.store(outputs + 4, logit_sum / VOCABULARY)
    if SQUARES:
        tl.store(outputs + 5, tl.log(squares) - 2.0 * log_total)
    if TOP_TOKEN:
        tl.store(top_tokens + row, top_token.to(tl.int64))

    if GRADIENT:
        tl.debug_barrier()  # every thread has read the target's logit before any overwrites it
        grad_output = tl.load(grad_log_probs + row)
        for start in range(0, VOCABULARY, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            inside = columns < VOCABULARY
            logits, derivative = _transformed(
                tl.load(rows + columns, mask=inside, other=0.0), inner, outer, CAPPED
            )
            log_probs = tl.where(inside, logits - top - log_total, float("-inf"))
            probs = tl.exp(log_probs)
            gradient = grad_output * (tl.where(columns == target, 1.0, 0.0) - probs)
            if ENTROPY_GRADIENT:
                gradient -= (
                    tl.load(grad_entropy + row) * probs * tl.where(probs > 0, log_probs + entropy, 0.0)
                )
            tl.store(rows + columns, (gradient * derivative).to(rows.dtype.element_ty), mask=inside)


def constants(
    vocabulary: int, transform: LogitTransform, request: Request, gradient: bool, entropy_gradient: bool
) -> dict[str, int]:
    """What the kernel is compiled for."""
    return {
        "VOCABULARY": vocabulary,
        "BLOCK": min(BLOCK, triton.next_power_of_2(vocabulary)),
        "CAPPED": transform.cap is not None,
        "ENTROPY": "entropy" in request.extras or entropy_gradient,
        "MEAN": "mean_logits" in request.extras,
        "SQUARES": "log_sum_sq_probs" in request.extras,
        "TOP_TOKEN": "top_token" in request.extras or "is_top1" in request.extras,
        "GRADIENT": gradient,
        "ENTROPY_GRADIENT": entropy_gradient,
    }


def options(block: int) -> dict[str, int]:
    # Unfused, a logit has the same bits wherever it is computed, so no log-prob is above zero.
    return {"num_warps": max(1, WARPS * block // BLOCK), "enable_fp_fusion": False}


def launch(
    tensors: Sequence[Tensor], grads: Sequence[Tensor | None], transform: LogitTransform, request: Request
) -> None:
    """`tensors` are the first four arguments of `logprobs_kernel`, and `grads` the next two."""
    logits, _, outputs, _ = tensors
    rows, vocabulary = logits.shape
    if transform.cap is None:
        factors = transform.scale / request.temperature, 1.0
    else:
        factors = transform.scale / transform.cap, transform.cap / request.temperature
    compiled_for = constants(vocabulary, transform, request, *(x is not None for x in grads))
    with torch.cuda.device_of(logits):
        logprobs_kernel[rows,](
            *(*tensors, *(outputs if x is None else x for x in grads), *factors),
            **compiled_for,
            **options(compiled_for["BLOCK"]),
        )
