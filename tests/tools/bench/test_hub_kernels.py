"""Bench needs no network, and says whether stock had the Hub kernels that a user's stock has."""

import os
from unittest import mock

import pytest
import torch
import transformers

from regraft import trials
from regraft.tools.bench import hub_kernels, tables
from regraft.trials import Case, gpu, models

pytestmark = pytest.mark.skipif(
    not hasattr(transformers.PreTrainedModel, "reset_kernels"),
    reason="this transformers has no default kernels",
)


class Norm(torch.nn.Module):
    def forward(self, hidden_states):
        return torch.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


@pytest.fixture
def hub(monkeypatch):
    """transformers then takes every model for one on a GPU, and asks this mock for each kernel."""
    download = mock.Mock()
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    monkeypatch.setattr("kernels._internals.layer.layer._get_layer_memoize", download)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr(gpu, "is_present", lambda: True)
    monkeypatch.setattr(gpu, "device", lambda: torch.device("cpu"))

    def train(model, mode=True, real=transformers.PreTrainedModel.train):
        model._kernels_device = torch.device("cuda" if mode else "cpu")
        return real(model, mode)

    monkeypatch.setattr(transformers.PreTrainedModel, "train", train)
    return download


def only_norms(repo, _):
    if "RMSNorm" not in repo.layer_name:
        raise FileNotFoundError
    return Norm


@pytest.mark.parametrize(
    ("answer", "reason"),
    [(only_norms, None), (ValueError("offline"), "(ValueError: offline)"), (FileNotFoundError, "no build")],
)
def test_they_are_used_if_they_can_be_loaded(answer, reason, hub):
    hub.side_effect = answer
    found = hub_kernels.choose()
    assert hub.called and found.used == (reason is None) and (reason or "") in (found.reason or "")
    # A user's own script and each peer run in a process of their own.
    assert (os.environ["USE_HUB_KERNELS"] == "0") == isinstance(answer, ValueError)
    line = tables._baseline({"half_precision": "float16", "hub_kernels": vars(found)})
    assert ("Stock has no Hub kernels" in line) != found.used


def test_the_users_switch_is_kept(hub, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    assert "USE_HUB_KERNELS" in hub_kernels.choose().reason and not hub.called


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("wanted", [False, True])
def test_a_trial_fetches_them_only_when_asked(wanted, on_device, hub):
    hub.side_effect = only_norms
    model = models.load_model(Case("dpo", on_device=on_device, hub_kernels=wanted)).train()
    assert hub.called == wanted == ("forward" in vars(model.model.norm))


@pytest.mark.parametrize("wanted", [False, True])
def test_the_reference_that_trl_loads_follows_the_policy(wanted, tmp_path):
    case = Case("grpo", lora=False, hub_kernels=wanted, options={"beta": 0.1})
    before, trainer = os.environ.get("USE_HUB_KERNELS"), trials.build(case, tmp_path, patched=False).trainer
    assert trainer.model.use_kernels == trainer.ref_model.use_kernels == wanted
    assert os.environ.get("USE_HUB_KERNELS") == before
