"""`gate * sigmoid(a gate + b gate^3) * up` and its gradients, in float32."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024  # on four warps, one 16-byte load a thread in half precision


@triton.jit
def gate_sigmoid(gate, a, b):
    return 1.0 / (1.0 + tl.exp(-gate * (a + b * gate * gate)))


@triton.jit
def forward_kernel(gates, ups, outputs, count, a, b, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    gate = tl.load(gates + offsets, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(ups + offsets, mask=inside, other=0.0).to(tl.float32)
    tl.store(
        outputs + offsets, (gate * gate_sigmoid(gate, a, b) * up).to(outputs.dtype.element_ty), mask=inside
    )


@triton.jit
def backward_kernel(grads, gates, ups, grad_gates, grad_ups, count, a, b, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    grad = tl.load(grads + offsets, mask=inside, other=0.0).to(tl.float32)
    gate = tl.load(gates + offsets, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(ups + offsets, mask=inside, other=0.0).to(tl.float32)
    sigmoid = gate_sigmoid(gate, a, b)
    derivative = sigmoid * (1.0 + (1.0 - sigmoid) * gate * (a + 3.0 * b * gate * gate))
    tl.store(grad_gates + offsets, (grad * up * derivative).to(grad_gates.dtype.element_ty), mask=inside)
    tl.store(grad_ups + offsets, (grad * gate * sigmoid).to(grad_ups.dtype.element_ty), mask=inside)


def forward(gate: Tensor, up: Tensor, a: float, b: float) -> Tensor:
    """All tensors here are contiguous, and of one shape and type."""
    output, count = torch.empty_like(gate), gate.numel()
    with torch.cuda.device_of(gate):
        forward_kernel[triton.cdiv(count, BLOCK),](gate, up, output, count, a, b, BLOCK=BLOCK)
    return output


def backward(grad: Tensor, gate: Tensor, up: Tensor, a: float, b: float) -> tuple[Tensor, Tensor]:
    """The gradients of `gate` and of `up`."""
    grad_gate, grad_up, count = torch.empty_like(gate), torch.empty_like(up), gate.numel()
    with torch.cuda.device_of(gate):
        backward_kernel[triton.cdiv(count, BLOCK),](
            grad, gate, up, grad_gate, grad_up, count, a, b, BLOCK=BLOCK
        )
    return grad_gate, grad_up
