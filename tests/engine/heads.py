"""The log-prob head on plain tensors, and what it should compute."""

import torch

from regraft.engine.kernels.logprobs import LogitTransform, Request
from regraft.engine.scoring.lm_head import LogProbHead

EXTRAS = frozenset({"entropy", "mean_logits", "is_top1", "top_token", "log_sum_sq_probs"})


def linear_head(hidden, weight, bias, targets, transform=None, request=None):
    head = LogProbHead(targets, request or Request(), transform or LogitTransform(), len(weight))
    return head.linear(hidden, weight, bias)


def module_head(hidden, project, vocabulary, targets, transform, request):
    return LogProbHead(targets, request, transform, vocabulary).through_module(hidden, project)


def transformed(logits, transform):
    scaled = logits * transform.scale
    return scaled if transform.cap is None else transform.cap * torch.tanh(scaled / transform.cap)
