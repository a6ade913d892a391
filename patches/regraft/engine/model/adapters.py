"""Find PEFT adapters whose result depends on the batch's shape: those that mix tokens or draw noise.

The probe cannot see them. It runs in evaluation mode, and a new adapter's zeros hide its branch. So a copy of
one layer of each kind is tried here, on the CPU, with random weights. The model itself is never run.
"""

import copy
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from regraft.core import state
from regraft.engine.errors import summarize
from regraft.engine.isolation import cpu_trial
from regraft.engine.model.wrappers import unwrap
from regraft.upstream import peft

# These are known to treat each token alone, and their layers cannot be copied under every sharding.
_KNOWN_LAYERS = "peft.tuners.lora.", "peft.tuners.trainable_tokens."
_KNOWN_VARIANTS = "Dora"
_WRAPPERS = "forward", "_old_forward", "_hf_hook"


class _ByAdapters(dict[Hashable, str | None]):
    pass


def obstacle(model: nn.Module) -> str | None:
    """Why this model's adapters need the trainer's own batches, if they do."""
    language_model = unwrap(model)
    configs = tuple((type(config), id(config)) for config in peft.configs(language_model))
    known = state.part(language_model, _ByAdapters)
    if configs not in known:
        reasons = (_try_layer(layer, name) for layer, name in _samples(language_model))
        known[configs] = next(filter(None, reasons), None)
    return known[configs]


def _samples(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """The smallest linear layer of each unknown kind, for each adapter: any can be switched on later."""
    layers = [x for x in model.modules() if "base_layer" in x._modules and vars(x).get("in_features")]
    samples: dict[object, tuple[nn.Module, str]] = {}
    for layer in sorted(layers, key=lambda x: vars(x)["in_features"] * vars(x)["out_features"]):
        variants = tuple(type(variant).__name__ for variant in vars(layer).get("lora_variant", {}).values())
        is_known = type(layer).__module__.startswith(_KNOWN_LAYERS)
        is_known &= all(name.startswith(_KNOWN_VARIANTS) for name in variants)
        base = _innermost(layer)
        if not is_known and (hasattr(base, "in_features") or type(base).__name__ == "Conv1D"):  # GPT-2's
            for name in peft.adapter_names(layer):
                samples.setdefault((type(layer), variants, name), (layer, name))
    return list(samples.values())


def _try_layer(layer: nn.Module, name: str) -> str | None:
    try:
        with torch.inference_mode(False), torch.enable_grad(), cpu_trial():
            hidden = torch.randn(2, 3, vars(layer)["in_features"])
            other = hidden.clone()
            other[0, 0] *= -8
            clone = _random_copy(layer)
            vars(clone).update({peft.OFF: False, peft.ACTIVE: [name], "merged_adapters": []})
            plain, changed, training = _run(clone, hidden), _run(clone, other), _run(clone, hidden, True)
    except Exception as failure:  # an unknown adapter can fail in any way
        return f"its adapter could not be tried ({summarize(failure)})"
    if not all(map(_agree, training, plain)):
        return "its adapter draws random numbers or reads the whole batch in training"
    if not _agree(plain[0].flatten(0, 1)[1:], changed[0].flatten(0, 1)[1:]):
        return "its adapter mixes the tokens of a batch"
    return None


def _run(layer: nn.Module, hidden: Tensor, training: bool = False) -> list[Tensor]:
    """The output and the weights' gradients. Plain dropout stays off: a run with it is never stock's."""
    for module in layer.modules():
        module.training = training and not isinstance(module, nn.Dropout)
    output, weights = layer(hidden), [weight for weight in layer.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(output.square().sum(), weights, materialize_grads=True) if weights else ()
    return [output.detach(), *gradients]


def _agree(found: Tensor, wanted: Tensor) -> bool:
    return bool((found - wanted).norm() <= 1e-5 * wanted.norm())


def _random_copy(module: nn.Module) -> nn.Module:
    """A copy without hooks, with random float32 weights, and with a plain matrix as its base layer."""
    clone = object.__new__(type(module))
    nn.Module.__init__(clone)
    for name, value in vars(module).items():
        if name not in vars(clone) and name not in _WRAPPERS:
            vars(clone)[name] = copy.deepcopy(value)
    for name, weight in module._parameters.items():
        clone._parameters[name] = None if weight is None else _random_like(weight)
    for name, buffer in module._buffers.items():
        clone._buffers[name] = None if buffer is None else _cpu_copy(buffer)
    for name, child in module.named_children():
        clone._modules[name] = _plain_base(module) if name == "base_layer" else _random_copy(child)
    return clone


def _random_like(weight: Tensor) -> nn.Parameter:
    if not weight.is_floating_point():
        return nn.Parameter(_cpu_copy(weight), requires_grad=False)
    shape = getattr(weight, "ds_shape", weight.shape)  # ZeRO-3 leaves the weight itself empty
    return nn.Parameter(torch.randn(shape) / 10)


def _cpu_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True)


def _plain_base(layer: nn.Module) -> nn.Module:
    base, sizes = _innermost(layer), (vars(layer)["in_features"], vars(layer)["out_features"])
    plain = nn.Linear(*sizes, base.bias is not None) if hasattr(base, "in_features") else _random_copy(base)
    return plain.requires_grad_(False)


def _innermost(layer: nn.Module) -> nn.Module:
    return _innermost(layer.get_submodule("base_layer")) if "base_layer" in layer._modules else layer
