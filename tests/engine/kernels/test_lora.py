"""LoRA's dropout and DoRA against PEFT's own layers."""

import copy

import pytest
import torch
from peft.tuners.lora.dora import DoraLinearLayer

import tiny
from engine.kernels.test_fusion import assert_as_its_own, score, trained
from engine.kernels.triton_tests import compile_launches, compiles, for_every_gpu, on_a_gpu
from regraft.core import notices
from regraft.emulation.counting import Counting
from regraft.engine import device
from regraft.engine.kernels import dora, fusion
from regraft.engine.probe import planner
from tiny import CPU, assert_near

DROPOUT, DORA = {"lora_dropout": 0.3}, {"use_dora": True}
IDS = tiny.two_groups().input_ids


def moved(model):
    """As after training: DoRA starts with gains of one, at which most of its terms vanish."""
    for name, weight in trained(model).named_parameters():
        if "magnitude" in name:
            weight.data *= 1 + torch.randn(weight.shape) / 4
    return model.train()


def outputs_and_gradients(model, plan, seed=0):
    torch.manual_seed(seed)
    with fusion.fused(model.base_model.model, plan):
        logits = model(input_ids=IDS.to(model.device), use_cache=False).logits
    return logits.detach(), tiny.gradient(model, logits.sin().sum(2), torch.ones((), device=model.device))


@pytest.mark.sampled
@pytest.mark.parametrize("gpu", "01")
@pytest.mark.parametrize(
    ("lora", "checkpoints"),
    [(DROPOUT, False), (DROPOUT, True), (DORA, True), (DORA | DROPOUT, True)],
    ids=str,
)
def test_the_same_seed_gives_pefts_masks_and_gradients(lora, checkpoints, gpu, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", gpu)
    model = moved(tiny.model(lora=lora))
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    plan, own = planner.plan_for(model, CPU).fusion, outputs_and_gradients(model, fusion.FusionPlan())
    outputs_and_gradients(model, plan)
    with tiny.forwards_run() as classes:
        found = outputs_and_gradients(model, plan)
    assert not any(cls.__module__.endswith(("lora.layer", "lora.dora")) for cls in classes)
    for pair in zip(found, own, strict=True):
        assert_near(*pair)
    assert torch.equal(outputs_and_gradients(model, plan, seed=1)[0], found[0]) == (
        "lora_dropout" not in lora
    )


@pytest.mark.parametrize("lora", [DROPOUT, DORA], ids=str)
@pytest.mark.gpu
def test_on_a_gpu_with_the_masks_that_were_drawn_there(lora, references, simulator, use_kernels, monkeypatch):
    model, masks = moved(tiny.model(lora=lora)).cuda(), []

    def recorded(*arguments):
        dropped, drawn = device.torch_dropout(*arguments)
        masks.extend(drawn)
        return dropped, drawn

    use_kernels(dropout=recorded)
    plan = planner.plan_for(model, model.device).fusion
    with simulator.counting() as counts:
        found = outputs_and_gradients(model, plan)
    if "lora_dropout" in lora:
        assert len(masks) == 2 * 7 and not torch.equal(masks[0], masks[1])
        assert abs(torch.cat([mask.flatten() for mask in masks]).float().mean() - 0.7) < 0.01
    else:
        assert [counts.kernels_by_name[name] for name in references if "dora" in name] == [2 * 7]
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda _, x: x * masks.pop(0).view_as(x) / 0.7)
    for pair in zip(found, outputs_and_gradients(model, fusion.FusionPlan()), strict=True):
        assert_near(*pair)


@pytest.mark.usefixtures("as_gpu")
def test_with_dropout_only_adapters_of_one_rank_are_joined():
    model = moved(tiny.model(lora=DROPOUT | {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"v_proj": 4}}))
    plans = planner.plan_for(model, CPU).fusion, fusion.FusionPlan()
    for pair in zip(*(outputs_and_gradients(model, plan) for plan in plans), strict=True):
        assert_near(*pair)


@pytest.mark.usefixtures("as_gpu")
@pytest.mark.parametrize(("lora", "most"), [(DROPOUT, 15), (DORA, 65)], ids=str)
def test_the_launches_that_a_checkpointed_layer_takes_beyond_plain_loras(lora, most):
    def launches(options):
        model, counting = tiny.model(lora=options, num_hidden_layers=1).train(), Counting()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        plan = planner.plan_for(model, CPU).fusion
        outputs_and_gradients(model, plan)
        with counting.installed():
            outputs_and_gradients(model, plan)
        return counting.counts["launches"]

    assert 0 < launches(lora) - launches({}) <= most


@pytest.mark.usefixtures("as_gpu")
@pytest.mark.sampled
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("lora", [DROPOUT, DORA, DORA | DROPOUT], ids=str)
def test_half_precision_is_as_close_as_pefts(lora, autocast):
    exact = moved(tiny.model(lora=lora, initializer_range=0.05))
    for weight in exact.parameters():
        weight.data = weight.data.bfloat16().float()
    half, unfused = copy.deepcopy(exact), fusion.FusionPlan()
    for weight in filter(lambda weight: not weight.requires_grad, half.parameters()):
        weight.data = weight.data.bfloat16()
    plan, wanted = planner.plan_for(exact, CPU).fusion, outputs_and_gradients(exact, unfused)[1]
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        ours, own = ((outputs_and_gradients(half, x)[1] - wanted).norm() for x in (plan, unfused))
    assert ours < 1.3 * own


@pytest.mark.usefixtures("as_gpu")
def test_dora_follows_its_weights_and_a_hook_on_its_magnitude():
    model = moved(tiny.model(lora=DORA))
    score(model)
    assert "lora.dora" not in assert_as_its_own(moved(model))
    magnitude = model.get_decoder().layers[0].mlp.up_proj.lora_magnitude_vector["default"]
    magnitude.register_forward_hook(lambda *seen: 2 * seen[2])
    assert "lora.dora" in assert_as_its_own(model)


@pytest.mark.usefixtures("as_gpu")
def test_a_release_whose_dora_computes_something_else_keeps_its_own(monkeypatch):
    own = DoraLinearLayer.forward
    monkeypatch.setattr(DoraLinearLayer, "forward", lambda *given, **more: 1.01 * own(*given, **more))
    assert "lora.layer" in assert_as_its_own(moved(tiny.model(lora=DORA)))


@pytest.mark.usefixtures("as_gpu")
def test_a_wrong_kernel_for_doras_norms_steps_aside(use_kernels):
    use_kernels(row_norms=lambda weight, *_: weight.norm(dim=1))
    assert "lora.layer" not in assert_as_its_own(moved(tiny.model(lora=DORA)))
    assert "torch computes them, because" in " ".join(notices.notes["gpu"])


@on_a_gpu
@pytest.mark.parametrize(
    ("types", "rank"),
    [((torch.float32,) * 2, 3), ((torch.bfloat16,) * 2, 40), ((torch.float32, torch.float16), 16)],
)
def test_the_kernel_for_doras_norms(types, rank):
    kernel, generator = (
        pytest.importorskip("regraft.engine.kernels.dora_triton"),
        torch.Generator().manual_seed(0),
    )
    shapes = (37, 300), (rank, 300), (37, rank)
    given = [
        torch.randn(x, generator=generator).to("cuda", t)
        for x, t in zip(shapes, (*types, types[1]), strict=True)
    ]
    wanted = dora.row_norms_reference(*(x.double() for x in given), 0.3)
    torch.testing.assert_close(kernel.row_norms(*given, 0.3).double(), wanted, rtol=1e-5, atol=0)


@compiles
@for_every_gpu
def test_the_kernel_for_doras_norms_compiles(capability, monkeypatch, tmp_path):
    kernel = pytest.importorskip("regraft.engine.kernels.dora_triton")
    made, dtype = (
        compile_launches(monkeypatch, tmp_path, capability),
        torch.bfloat16 if capability >= 80 else torch.float16,
    )
    kernel.row_norms(*(torch.empty(shape, dtype=dtype) for shape in ((64, 4096), (64, 4096), (64, 64))), 2.0)
    assert made[0].spilled_bytes == 0


def test_a_model_may_change_a_fused_layers_output_in_place():
    model = moved(tiny.model(lora={}))
    model.get_decoder().layers[0].self_attn.v_proj.register_forward_hook(lambda *seen: seen[2].clamp_(-1, 1))
    assert "lora.layer" not in assert_as_its_own(model)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("lora", [DROPOUT, DORA, DORA | DROPOUT], ids=str)
def test_the_fused_layers_peak_below_pefts(lora, checkpoints, references, simulator):
    model, peaks = moved(tiny.model(lora=lora, intermediate_size=96)).cuda(), []
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    plan = fusion.candidates(model.base_model.model, model.device, lambda: model(input_ids=IDS.cuda()))
    for chosen in (plan, plan, fusion.FusionPlan()):  # the first pass checks the kernels
        torch.cuda.reset_peak_memory_stats()
        outputs_and_gradients(model, chosen)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] < peaks[2]
