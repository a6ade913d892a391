"""The training loop's walks through the model are left out, and all that they did still happens."""

import pytest
import torch
from accelerate.utils.other import has_compiled_regions
from transformers import TrainerCallback

import regraft
import tiny
from regraft.trials import Case, build, differences, measure

CASE = Case("sft", steps=4).with_options(max_grad_norm=0.05)


def both(change, folder):
    runs = []
    for patched in (False, True):
        run = build(CASE, folder, patched=patched)
        run.seen = change(run.trainer)
        runs.append(measure(run))
    assert differences(*runs) == []
    assert runs[0].trainer.state.total_flos == runs[1].trainer.state.total_flos > 0
    return runs


def after_each_step(trainer, act):
    class Acting(TrainerCallback):
        def on_step_end(self, _, state, *__, **___):
            act(state.global_step)

    trainer.add_callback(Acting)


def test_later_steps_make_no_walk(tmp_path, monkeypatch):
    pytest.importorskip("transformers", "5.3")
    walks, named_modules, train = [], torch.nn.Module.named_modules, torch.nn.Module.train

    def change(trainer):
        last, by_step = trainer.model.get_base_model().model.norm, []
        for name, own in (("named_modules", named_modules), ("train", train)):

            def counted(module, *args, own=own, **kwargs):
                walks.extend([own] * (module is last))
                return own(module, *args, **kwargs)

            counted.__module__ = own.__module__
            monkeypatch.setattr(torch.nn.Module, name, counted)
        monkeypatch.setattr("regraft.core.authors.is_library_code", lambda _: True)
        after_each_step(trainer, lambda _: by_step.append(len(walks)))
        return by_step

    stock, patched = (run.seen[2] - run.seen[1] for run in both(change, tmp_path))
    assert stock >= 8 and patched == 0


def test_a_mode_or_a_weight_that_changes_between_steps_is_seen(tmp_path):
    def change(trainer):
        layer, modes = trainer.model.get_base_model().model.layers[0], []

        def act(step):
            modes.append(layer.mlp.training)
            layer.mlp.eval()
            if step == 2:
                layer.added = torch.nn.Linear(3, 3).requires_grad_(False)
                layer.added.weight.grad = torch.ones(3, 3)
            elif step == 3:
                modes.append(layer.added.weight.grad is None)

        after_each_step(trainer, act)
        return modes

    assert [run.seen for run in both(change, tmp_path)] == [[True] * 5] * 2


def test_checkpointing_is_switched_on_every_module_that_has_the_flag():
    def flags():
        model = tiny.model(lora={})
        model.gradient_checkpointing_enable()
        layer = model.get_base_model().model.layers[0]
        layer.mlp.gradient_checkpointing = False
        layer.added = type("Own", (torch.nn.Identity,), {"gradient_checkpointing": False})()
        layer.compiled = torch.compile(torch.nn.Identity(), backend="eager")
        model.gradient_checkpointing_enable()
        found = [name for name, module in model.named_modules() if vars(module).get("gradient_checkpointing")]
        return found, len(model.get_input_embeddings()._forward_hooks), has_compiled_regions(model)

    stock = flags()
    assert regraft.patch()["loop"].state == "applied"
    assert flags() == stock and any(name.endswith("added") for name in stock[0]) and stock[2]


def test_a_layers_own_train_is_called_before_each_micro_batch(tmp_path):
    def change(trainer):
        mlp, calls = trainer.model.get_base_model().model.layers[0].mlp, []

        class Own(type(mlp)):
            def train(self, mode=True):
                calls.append(mode)
                return super().train(mode)

        mlp.__class__ = Own
        return calls

    stock, patched = both(change, tmp_path)
    assert stock.seen == patched.seen and len(stock.seen) >= 8
