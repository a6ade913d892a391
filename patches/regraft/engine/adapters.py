"""Find PEFT adapters whose result depends on the batch's shape: those that mix tokens or draw noise.

The probe cannot see them. It runs in evaluation mode, and a new adapter's zeros hide its branch. So a copy of
one layer of each kind is tried here, on the CPU, with random weights. The model itself is never run.
"""

import copy
import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from regraft.core import state
from regraft.engine import devices, models
from regraft.engine.devices import selfcheck
from regraft.upstream import peft

# These are known to treat each token alone, and their layers cannot be copied under every sharding.
_KNOWN_LAYERS = "peft.tuners.lora.", "peft.tuners.trainable_tokens."
_KNOWN_VARIANTS = "Dora"
_WRAPPERS = "forward", "_old_forward", "_hf_hook"


class _Obstacles(dict[Hashable, str | None]):
    """One model's, for each set of adapters that it has had."""


def obstacle(model: nn.Module) -> str | None:
    """Why this model's adapters need the trainer's own batches, if they do."""
    language_model = models.language_model(model)
    configs = tuple((type(config), id(config)) for config in peft.configs(language_model))
    known = state.part(language_model, _Obstacles)
    if configs not in known:
        known[configs] = next(filter(None, map(_tried, _samples(language_model))), None)
    return known[configs]


def _samples(model: nn.Module) -> list[Any]:
    """The smallest linear layer of each kind that is not known."""
    layers = [x for x in model.modules() if "base_layer" in x._modules and vars(x).get("in_features")]
    samples: dict[object, nn.Module] = {}
    for layer in sorted(layers, key=lambda x: vars(x)["in_features"] * vars(x)["out_features"]):
        variants = tuple(type(variant).__name__ for variant in vars(layer).get("lora_variant", {}).values())
        is_known = type(layer).__module__.startswith(_KNOWN_LAYERS)
        is_known &= all(name.startswith(_KNOWN_VARIANTS) for name in variants)
        if not is_known and _is_linear(layer):
            samples.setdefault((type(layer), variants), layer)
    return list(samples.values())


def _is_linear(layer: Any) -> bool:
    base = layer.get_base_layer()
    return hasattr(base, "in_features") or type(base).__name__ == "Conv1D"  # GPT-2's is a transposed matrix


def _tried(layer: Any) -> str | None:
    rewind = devices.random_rewinder(torch.device("cpu"))
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            devices.TrialDraws(0),
        ):
            return _difference(layer)
    except Exception as failure:  # an unknown adapter can fail in any way
        return f"its adapter could not be tried ({selfcheck.summary(failure)})"
    finally:
        rewind()


def _difference(layer: Any) -> str | None:
    hidden = torch.randn(2, 3, layer.in_features)
    other = hidden.clone()
    other[0, 0] *= -8
    clone = _copied(layer)
    vars(clone).update({peft.OFF: False, "merged_adapters": []})
    read = functools.partial(_output_and_gradients, clone)
    plain, changed = read(hidden, training=False), read(other, training=False)
    if not all(map(_agree, read(hidden, training=True), plain)):
        return "its adapter draws random numbers or reads the whole batch in training"
    if not _agree(plain[0].flatten(0, 1)[1:], changed[0].flatten(0, 1)[1:]):
        return "its adapter mixes the tokens of a batch"
    return None


def _output_and_gradients(layer: nn.Module, hidden: Tensor, training: bool) -> list[Tensor]:
    """Plain dropout stays off: a run with it is never stock's."""
    for module in layer.modules():
        module.training = training and not isinstance(module, nn.Dropout)
    output, weights = layer(hidden), [weight for weight in layer.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(output.square().sum(), weights, materialize_grads=True) if weights else ()
    return [output.detach(), *gradients]


def _agree(found: Tensor, wanted: Tensor) -> bool:
    return bool((found - wanted).norm() <= 1e-5 * wanted.norm())


def _copied(module: Any) -> nn.Module:
    """A copy without hooks, with random float32 weights, and with a plain matrix as its base layer."""
    clone = object.__new__(type(module))
    nn.Module.__init__(clone)
    for name, value in vars(module).items():
        if name not in vars(clone) and name not in _WRAPPERS:
            vars(clone)[name] = copy.deepcopy(value)
    for name, weight in module._parameters.items():
        clone._parameters[name] = None if weight is None else _random_like(weight)
    for name, buffer in module._buffers.items():
        clone._buffers[name] = None if buffer is None else _on_cpu(buffer)
    for name, child in module.named_children():
        clone._modules[name] = _base_layer(module) if name == "base_layer" else _copied(child)
    return clone


def _random_like(weight: Tensor) -> nn.Parameter:
    if not weight.is_floating_point():
        return nn.Parameter(_on_cpu(weight), requires_grad=False)
    shape = getattr(weight, "ds_shape", weight.shape)  # ZeRO-3 leaves the weight itself empty
    return nn.Parameter(torch.randn(shape) / 10)


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True)


def _base_layer(layer: Any) -> nn.Module:
    base = layer.get_base_layer()
    if hasattr(base, "in_features"):
        return nn.Linear(layer.in_features, layer.out_features, base.bias is not None).requires_grad_(False)
    return _copied(base).requires_grad_(False)
