"""The emulated back end's table, and its reference kernels for the layers and the LM head."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from regraft.emulation import attention, graph
from regraft.emulation.operators import Call, reference, replays
from regraft.engine.cpu.decoding import short_rms_norm
from regraft.engine.cpu.dropout import in_turn
from regraft.engine.device import Kernels
from regraft.engine.kernels import Context, Function, decode_linear, dora, logprobs
from regraft.engine.kernels.logprobs import LogitTransform, Request
from regraft.engine.kernels.rms_norm import add_norm_reference
from regraft.engine.kernels.swiglu import ACTIVATIONS


def kernels(device: torch.device) -> Kernels:
    """A GPU's table, with one operator in place of each kernel and a list of them in place of a graph."""
    return Kernels(
        has_embedding_bag=True,
        compiles_flex_attention=False,
        rms_norm=rms_norm,
        dropout=dropout,
        swiglu=swiglu,
        swiglu_backward=swiglu_backward,
        row_norms=row_norms,
        logprobs=launch_logprobs,
        addmm_float32=addmm_float32,
        varlen_attention=attention.varlen,
        decode_attention=attention.decode,
        add_norm=add_norm,
        joined_linear=lambda *arguments: joined_linear(*arguments[:-1]),  # the last only chooses the tiles
        lora_shrink=lora_shrink,
        capture=graph.capture,
    )


def rms_norm(hidden: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    hidden = hidden.contiguous()  # as CUDA's operator does, with a kernel of its own
    return (_RmsNorm.apply if torch.is_grad_enabled() else _rms_norm)(hidden, weight, epsilon)


_rms_norm = reference("rms_norm(Tensor hidden, Tensor? weight, float epsilon) -> Tensor")(short_rms_norm)


@replays(_rms_norm)
def _replay_rms_norm(hidden: Tensor, weight: Tensor | None, epsilon: float, out: Tensor) -> list[Call]:
    size = hidden.shape[-1]
    rows, out = hidden.view(-1, 1, size), out.view(-1, 1, size)
    factor, least = rows.new_empty(len(rows), 1, 1), rows.new_full((), epsilon)
    calls: list[Call] = [
        functools.partial(torch.baddbmm, least, rows, rows.mT, alpha=1 / size, out=factor),
        factor.rsqrt_,
        functools.partial(torch.mul, rows, factor, out=out),
    ]
    return calls if weight is None else [*calls, functools.partial(out.mul_, weight)]


def _inverse_rms(hidden: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(
        hidden, 2, -1, True, dtype=torch.promote_types(hidden.dtype, torch.float32)
    )
    return length.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()


@reference("rms_norm_backward(Tensor grad, Tensor hidden, Tensor? weight, float epsilon) -> Tensor")
def _rms_norm_backward(grad: Tensor, hidden: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    factor = _inverse_rms(hidden, epsilon)
    normed, grad = hidden * factor, grad.to(factor.dtype)
    grad = grad if weight is None else grad * weight
    along = (grad * normed).sum(-1, keepdim=True)
    return torch.addcmul(grad, normed, along, value=-1 / hidden.shape[-1]).mul_(factor).to(hidden.dtype)


@replays(_rms_norm_backward)
def _replay_rms_norm_backward(
    grad: Tensor, hidden: Tensor, weight: Tensor | None, epsilon: float, out: Tensor
) -> list[Call]:
    size = hidden.shape[-1]
    rows, grad, out = (x.view(-1, 1, size) for x in (hidden, grad, out))
    (squares, along), least = rows.new_empty(2, len(rows), 1, 1), rows.new_full((), epsilon)
    return [
        functools.partial(torch.mul, grad, 1 if weight is None else weight, out=out),
        functools.partial(torch.baddbmm, least, rows, rows.mT, alpha=1 / size, out=squares),
        functools.partial(torch.bmm, out, rows.mT, out=along),
        functools.partial(along.div_, squares),
        functools.partial(out.addcmul_, rows, along, value=-1 / size),
        squares.rsqrt_,
        functools.partial(out.mul_, squares),
    ]


@reference("rms_norm_weight_backward(Tensor grad, Tensor hidden, float epsilon) -> Tensor")
def _rms_norm_weight_backward(grad: Tensor, hidden: Tensor, epsilon: float) -> Tensor:
    return (
        (hidden * _inverse_rms(hidden, epsilon) * grad).reshape(-1, hidden.shape[-1]).sum(0).to(hidden.dtype)
    )


class _RmsNorm(Function):
    @staticmethod
    def forward(ctx: Context, hidden: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.weight, ctx.epsilon = weight, epsilon
        return _rms_norm(hidden, weight, epsilon)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (hidden,), grad = ctx.saved_tensors, grads[0].contiguous()
        grad_weight = (
            _rms_norm_weight_backward(grad, hidden, ctx.epsilon) if ctx.needs_input_grad[1] else None
        )
        return _rms_norm_backward(grad, hidden, ctx.weight, ctx.epsilon), grad_weight, None


dropout = reference("dropout(Tensor hidden, float probability, int count) -> (Tensor, Tensor)")(in_turn)
row_norms = reference("row_norms(Tensor weight, Tensor a, Tensor b, float scale) -> Tensor")(
    dora.row_norms_reference
)
add_norm = reference(
    "add_norm(Tensor left, Tensor right, Tensor weight, float epsilon, float offset, ScalarType dtype)"
    " -> (Tensor, Tensor)"
)(add_norm_reference)
joined_linear = reference(
    "joined_linear(Tensor? hidden, Tensor[] sources, Tensor? biases, Tensor? low_ranks, Tensor? all_b,"
    " float[]? activation, ScalarType dtype) -> Tensor"
)(decode_linear.reference)
lora_shrink = reference(
    "lora_shrink(Tensor hidden, Tensor all_a, float dropout, Tensor? seed, int salt) -> Tensor"
)(decode_linear.shrink_reference)


@reference("gated(Tensor gate, Tensor up, float a, float b) -> Tensor")
def swiglu(gate: Tensor, up: Tensor, a: float, b: float) -> Tensor:
    return ACTIVATIONS[a, b](gate.float()).mul_(up).to(gate.dtype)


@replays(swiglu)
def _replay_swiglu(gate: Tensor, up: Tensor, a: float, b: float, out: Tensor) -> list[Call]:
    aten = torch.ops.aten
    activate = functools.partial(aten.gelu.out, approximate="tanh") if b else aten.silu.out
    return [functools.partial(activate, gate, out=out), functools.partial(out.mul_, up)]


@reference("gated_backward(Tensor grad, Tensor gate, Tensor up, float a, float b) -> (Tensor, Tensor)")
def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor, a: float, b: float) -> tuple[Tensor, Tensor]:
    exact, grad_activation = gate.float(), grad.float() * up
    if b:
        grad_gate = torch.ops.aten.gelu_backward(grad_activation, exact, approximate="tanh")
    else:
        grad_gate = torch.ops.aten.silu_backward(grad_activation, exact)
    del grad_activation  # the kernel has no such tensor, and this is often a layer's peak
    return grad_gate.to(gate.dtype), ACTIVATIONS[a, b](exact).mul_(grad).to(gate.dtype)


@replays(swiglu_backward)
def _replay_swiglu_backward(
    grad: Tensor, gate: Tensor, up: Tensor, a: float, b: float, grad_gate: Tensor, grad_up: Tensor
) -> list[Call]:
    aten, options = torch.ops.aten, {"approximate": "tanh"} if b else {}
    backward = (aten.gelu_backward if b else aten.silu_backward).grad_input
    return [
        functools.partial(torch.mul, grad, up, out=grad_gate),
        functools.partial(backward, grad_gate, gate, **options, grad_input=grad_gate),
        *_replay_swiglu(gate, grad, a, b, grad_up),
    ]


@reference("addmm_float32(Tensor(a!) total, Tensor left, Tensor right) -> ()")
def addmm_float32(total: Tensor, left: Tensor, right: Tensor) -> None:
    total.addmm_(left.float(), right.float())


def launch_logprobs(
    tensors: Sequence[Tensor], grads: Sequence[Tensor | None], transform: LogitTransform, request: Request
) -> None:
    logprob_rows(
        *tensors, *grads, transform.scale, transform.cap, request.temperature, " ".join(request.extras)
    )


@reference(
    "logprobs(Tensor(a!) logits, Tensor targets, Tensor(b!) columns, Tensor(c!) top_tokens,"
    " Tensor? grad_log_probs, Tensor? grad_entropy, float scale, float? cap, float temperature,"
    " str extras) -> ()"
)
def logprob_rows(
    logits: Tensor,
    targets: Tensor,
    columns: Tensor,
    top_tokens: Tensor,
    grad_log_probs: Tensor | None,
    grad_entropy: Tensor | None,
    scale: float,
    cap: float | None,
    temperature: float,
    extras: str,
) -> None:
    request = Request(temperature, frozenset(extras.split()), grad_entropy is not None)
    settings = targets, LogitTransform(scale, cap), request
    gain = 1.0 if grad_log_probs is not None and grad_entropy is None else None
    values, grad = logprobs.reference_statistics(logits.to(torch.float32, copy=True), *settings, gain)
    for name, value in values.items():
        (top_tokens if name == "top_token" else columns[:, logprobs.COLUMNS.index(name)]).copy_(value)
    if grad_log_probs is not None and grad_entropy is not None:
        logits.copy_(logprobs.reference_gradient(logits, *settings, (grad_log_probs, grad_entropy)))
    elif grad_log_probs is not None and grad is not None:
        logits.copy_(grad.mul_(grad_log_probs[:, None]))
