"""Dropout for several layers on one input. A launch costs a CPU nothing, so its masks can be stock's."""

import torch
from torch import Tensor


def in_turn(hidden: Tensor, probability: float, count: int) -> tuple[Tensor, Tensor]:
    """As `device.torch_dropout`, with the masks that `count` calls of `nn.Dropout` would draw."""
    masks = hidden.new_empty((count, *hidden.shape), dtype=torch.bool)
    for mask in masks:
        mask.bernoulli_(1 - probability)
    return masks.to(hidden.dtype).mul_(hidden).div_(1 - probability), masks
