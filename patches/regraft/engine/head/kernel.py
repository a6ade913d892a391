"""The Triton kernel of the head: one program reads a row of logits, then overwrites it with its gradient."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.engine.head.softmax import LogitTransform, Request

# 512 threads with two 16-byte loads each: an H100's multiprocessor holds two such programs or more,
# which keeps 32 KiB in flight on each, about twice what its share of the memory bandwidth needs.
BLOCK = 8192
WARPS = 16


@triton.jit
def _transformed(raw, inner, outer, CAPPED: tl.constexpr):  # type: ignore[no-untyped-def]
    """The logits, and their slope against the head's output."""
    logits = raw.to(tl.float32) * inner
    if CAPPED:
        decay = tl.exp(-2.0 * tl.abs(logits))
        bent = (1.0 - decay) / (1.0 + decay)
        return tl.where(logits < 0, -bent, bent) * outer, (1.0 - bent * bent) * (inner * outer)
    else:
        return logits, inner


@triton.jit
def softmax_rows(  # type: ignore[no-untyped-def]
    raw,  # [rows, VOCABULARY]
    targets,  # [rows]
    figures,  # [rows, 6]
    top_tokens,  # [rows]
    of_log_probs,  # [rows]
    of_entropy,  # [rows]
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
    raw += row * VOCABULARY
    target = tl.load(targets + row)
    known = (target >= 0) & (target < VOCABULARY)
    picked, _ = _transformed(tl.load(raw + target, mask=known, other=0.0), inner, outer, CAPPED)
    picked = tl.where(known, picked, float("nan"))

    # Sums over exp(logit - top), rescaled when the top rises. It starts finite: a row may open with -inf.
    top = tl.full((), -1e30, tl.float32)
    top_token = tl.full((), 0, tl.int32)
    total = tl.full((), 0.0, tl.float32)
    weighted = tl.full((), 0.0, tl.float32)
    squares = tl.full((), 0.0, tl.float32)
    plain = tl.full((), 0.0, tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < VOCABULARY
        logits = _transformed(tl.load(raw + columns, mask=inside, other=0.0), inner, outer, CAPPED)[0]
        if MEAN:
            plain += tl.sum(logits)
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
    figures += row * 6
    tl.store(figures, picked - top - log_total)
    tl.store(figures + 1, top + log_total)
    tl.store(figures + 2, tl.where(top_token == target, 1.0, 0.0))
    if ENTROPY:
        tl.store(figures + 3, entropy)
    if MEAN:
        tl.store(figures + 4, plain / VOCABULARY)
    if SQUARES:
        tl.store(figures + 5, tl.log(squares) - 2.0 * log_total)
    if TOP_TOKEN:
        tl.store(top_tokens + row, top_token.to(tl.int64))

    if GRADIENT:
        tl.debug_barrier()  # every thread has read the target's logit before any overwrites it
        pull = tl.load(of_log_probs + row)
        for start in range(0, VOCABULARY, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            inside = columns < VOCABULARY
            logits, slope = _transformed(tl.load(raw + columns, mask=inside, other=0.0), inner, outer, CAPPED)
            log_probs = tl.where(inside, logits - top - log_total, float("-inf"))
            probs = tl.exp(log_probs)
            gradient = pull * (tl.where(columns == target, 1.0, 0.0) - probs)
            if ENTROPY_GRADIENT:
                gradient -= tl.load(of_entropy + row) * probs * tl.where(probs > 0, log_probs + entropy, 0.0)
            tl.store(raw + columns, (gradient * slope).to(raw.dtype.element_ty), mask=inside)


def constants(
    vocabulary: int, transform: LogitTransform, request: Request, gradient: bool, of_entropy: bool
) -> dict[str, Any]:
    """What the kernel is compiled for."""
    return {
        "VOCABULARY": vocabulary,
        "BLOCK": min(BLOCK, triton.next_power_of_2(vocabulary)),
        "CAPPED": transform.cap is not None,
        "ENTROPY": "entropy" in request.extras or of_entropy,
        "MEAN": "mean_logits" in request.extras,
        "SQUARES": "log_sum_sq_probs" in request.extras,
        "TOP_TOKEN": "top_token" in request.extras or "is_top1" in request.extras,
        "GRADIENT": gradient,
        "ENTROPY_GRADIENT": of_entropy,
    }


def options(block: int) -> dict[str, Any]:
    # Unfused, a logit has the same bits wherever it is computed, so no log-prob is above zero.
    return {"num_warps": max(1, WARPS * block // BLOCK), "enable_fp_fusion": False}


def run(
    tensors: Sequence[Tensor], upstream: Sequence[Tensor | None], transform: LogitTransform, request: Request
) -> None:
    """`tensors` are the first four arguments of `softmax_rows`, and `upstream` the next two."""
    raw, _, figures, _ = tensors
    rows, vocabulary = raw.shape
    if transform.cap is None:
        factors = transform.scale / request.temperature, 1.0
    else:
        factors = transform.scale / transform.cap, transform.cap / request.temperature
    compiled_for = constants(vocabulary, transform, request, *(x is not None for x in upstream))
    with torch.cuda.device_of(raw):
        softmax_rows[rows,](
            *(*tensors, *(figures if x is None else x for x in upstream), *factors),
            **compiled_for,
            **options(compiled_for["BLOCK"]),
        )
