"""Whole training runs on the GPU's forms of attention, against stock TRL with the same backend."""

import pytest
import torch

from engine.attention import flash_kernels
from regraft.core import notices
from regraft.engine import cuda
from regraft.engine.attention import padded
from regraft.trials import Case, differences, train, train_both, update_error
from regraft.trials.models import load_model

GEMMA = {"sliding_window": 9, "attn_logit_softcapping": 3.0}
CHECKPOINTS = {"gradient_checkpointing": True}


@pytest.fixture(autouse=True)
def as_on_a_gpu(use_kernels, monkeypatch):
    use_kernels(looped_attention=None)
    monkeypatch.setenv("REGRAFT_STRICT", "1")


@pytest.mark.parametrize(
    "case",
    [
        Case("grpo", options=CHECKPOINTS),
        Case("dpo", model_type="gemma2", traits=GEMMA, attention="eager"),
        pytest.param(Case("kto", model_type="mistral", traits={"sliding_window": 9}), marks=pytest.mark.slow),
    ],
    ids=lambda case: case.trainer,
)
def test_padded_segments(case, monkeypatch):
    monkeypatch.setattr(padded.OneMask, "suits", lambda layout: False)
    stock, patched = train_both(case)
    assert differences(stock, patched) == []
    assert patched.report[case.trainer].counts["packed"]
    assert "padded segments" in " ".join(notices.notes["gpu"])


@pytest.mark.parametrize(
    "case",
    [
        Case("grpo", model_type="llama", options=CHECKPOINTS),
        pytest.param(
            Case("grpo", model_type="mistral", traits={"sliding_window": 9}), marks=pytest.mark.slow
        ),
        Case("dpo", model_type="gemma2", traits=GEMMA),
        pytest.param(Case("kto"), marks=pytest.mark.slow),
    ],
    ids=lambda case: f"{case.trainer}-{case.model_type}",
)
def test_a_model_loaded_with_flash_attention_keeps_it(case, monkeypatch):
    flash_kernels.install_flash_attn(monkeypatch)
    runs = []
    for patched in (False, True):
        model = load_model(case)
        model.config._attn_implementation = "flash_attention_2"  # loading with it asks for a GPU
        model.config.use_cache = False  # with a cache, transformers 4.52 refuses padding on the right
        runs.append(train(case.but(arguments={"model": model}), patched=patched))
    assert differences(*runs) == []
    assert runs[1].report[case.trainer].counts["packed"]
    assert list(notices.notes["gpu"]) == ["variable-length flash_attention_2 passed its self-check"]


@pytest.mark.parametrize("trainer", ["grpo", pytest.param("dpo", marks=pytest.mark.slow)])
def test_a_flex_model_trains_as_stock_does_with_sdpa(trainer, as_gpu):
    """Stock has no gradients of flex attention on a CPU."""
    case = Case(trainer, model_type="llama", prompt=(130, 150), steps=1, options=CHECKPOINTS)
    stock, model = train(case, patched=False), load_model(case)
    model.config._attn_implementation = "flex_attention"
    with torch.compiler.set_stance("default", force_backend="eager"):  # for stock's own calls
        patched = train(case.but(arguments={"model": model}), patched=True)
    assert differences(stock, patched) == []
    assert "block-sparse flex attention passed its self-check" in notices.notes["gpu"]


def test_an_sdpa_model_in_half_precision_gets_torchs_flash_operator(use_kernels):
    use_kernels(varlen_attention=cuda._flash_attention)
    case = Case("dpo", steps=1, options=CHECKPOINTS)
    exact, half = train(case, patched=False), case.with_options(bf16=True)
    with flash_kernels.torch_flash():
        stock, patched = train_both(half)
    assert update_error(exact, patched) < 2 * update_error(exact, stock) < 0.5
    assert "torch's variable-length flash attention passed its self-check" in notices.notes["gpu"]
