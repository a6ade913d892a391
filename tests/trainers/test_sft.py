"""SFT's options keep their meaning, and what needs the logits gets them."""

import pytest
import torch
import trl

import regraft
from parity.checks import TRAINERS, TRL, same_run, tier
from parity.pipeline import SYSTEM, under_one_system_prompt
from regraft.trials import Case, build, differences, measure, train, update_error
from regraft.trials.data import make_tokenizer
from regraft.trials.models import load_model
from regraft.upstream import releases

pytestmark = pytest.mark.skipif("sft" not in TRAINERS, reason="SFT is stock on this release")
models_loss = pytest.mark.skipif(
    not releases.has(releases.SFT_LOSS_IS_THE_MODELS), reason=f"TRL {TRL} works the loss out itself"
)

SFT = Case("sft", steps=1)
FLAT = {"padding_free": True, "max_length": None}
MARKED_TURNS = (
    "{% for message in messages %} {{ message.role }}{% if message.role == 'assistant' %}"
    " {% generation %}{{ message.content }}<eos>{% endgeneration %}"
    "{% else %} {{ message.content }}<eos>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %} assistant{% endif %}"
)


def both(case, change, tmp_path):
    runs = [build(case, tmp_path, patched=False)]
    change(runs[0].trainer)
    measure(runs[0])
    runs.append(build(case, tmp_path, patched=True))
    change(runs[1].trainer)
    measure(runs[1])
    assert differences(*runs) == []
    return runs


def collating(changes):
    def change(trainer):
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: (batch := collate(rows)) | changes(batch)

    return change


def said(run):
    return " ".join(run.report["sft"].notes)


@pytest.mark.parametrize("options", [{}, FLAT], ids=["padded", "padding-free"])
def test_a_system_prompt_is_computed_once_a_batch(options):
    rows = under_one_system_prompt(4)
    _, patched = same_run(SFT.but(rows=rows, accumulation=1, options=options))
    tokens, shared = sum(map(len, patched.trainer.train_dataset["input_ids"])), len(SYSTEM["content"].split())
    assert patched.report["sft"].counts["computed tokens"] <= tokens - 3 * shared


def test_only_the_assistants_turns_are_trained_on():
    tokenizer, rows = make_tokenizer(SFT.vocabulary), under_one_system_prompt(9)
    tokenizer.chat_template = MARKED_TURNS
    opening = rows[0]["prompt"] + rows[0]["completion"]
    talks = [{"messages": [*opening, row["prompt"][1], *row["completion"]]} for row in rows[1:]]
    case = SFT.but(rows=talks, arguments={"processing_class": tokenizer})
    stock, patched = same_run(case.with_options(assistant_only_loss=True))
    assert update_error(stock, train(case, patched=False)) > 0.1
    counts = patched.report["sft"].counts
    assert counts["computed tokens"] < 0.6 * counts["padded tokens"]


def test_documents_are_not_parted_in_a_model_that_ignores_their_positions(monkeypatch):
    from transformers.masking_utils import create_causal_mask
    from transformers.models.opt import modeling_opt

    def as_before_transformers_5_27_1(*arguments, position_ids=None, **options):
        return create_causal_mask(*arguments, **options)

    monkeypatch.setattr(modeling_opt, "create_causal_mask", as_before_transformers_5_27_1, raising=False)
    _, patched = same_run(SFT.but(model_type="opt", options=FLAT), "stock")
    assert "the documents in a packed row see each other" in said(patched)


@pytest.mark.parametrize("options", [{}, FLAT], ids=["padded", "padding-free"])
def test_the_balancing_loss_is_kept(options):
    traits = {"output_router_logits": True, "router_aux_loss_coef": 2.0}
    case = SFT.but(model_type="mixtral", traits=traits, lora=False, rows=under_one_system_prompt(8))
    stock, _ = same_run(case.with_options(**options))
    assert stock.logs[0]["aux_loss"] > 0


def test_labels_that_are_not_the_tokens_are_trained_on_as_they_are(tmp_path):
    relabel = collating(lambda batch: {"labels": batch["labels"].masked_fill(batch["labels"] % 5 == 1, 20)})
    _, patched = both(SFT, relabel, tmp_path)
    assert tier(patched) == "stock" and "not the row's own tokens" in said(patched)


@pytest.mark.skipif(releases.has(releases.SFT_ENTROPY_OF_ALL_TOKENS), reason="stock fails on such a mask")
def test_a_square_mask_goes_to_the_model_as_it_is(tmp_path):
    def square(batch):
        mask = batch["attention_mask"].bool()
        return {"attention_mask": mask[:, None, None].repeat(1, 1, mask.shape[1], 1).tril()}

    _, patched = both(SFT, collating(square), tmp_path)
    assert tier(patched) == "stock" and "the attention mask does not have the shape" in said(patched)


def test_an_evaluation_with_no_label_has_stocks_loss(tmp_path):
    unlabel = collating(lambda batch: {"labels": torch.full_like(batch["labels"], -100)})
    losses = []
    for patched in (False, True):
        trainer = build(SFT.but(evaluate=True), tmp_path, patched=patched).trainer
        unlabel(trainer)
        losses.append(trainer.evaluate()["eval_loss"])
    assert losses[1] == pytest.approx(losses[0], nan_ok=True)
    assert regraft.report()["sft"].counts["packed"]


def test_documents_keep_the_frequencies_of_a_dynamic_rope():
    traits = {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 16}
    same_run(SFT.but(model_type="llama", traits=traits, options=FLAT), {"<1.3": "stock", ">=1.3": "packed"})


def test_a_loss_function_gets_the_real_logits_even_in_a_strict_run(monkeypatch):
    def squared(outputs, labels, num_items_in_batch=None):
        assert type(outputs.logits) is torch.Tensor
        return outputs.logits.square().mean()

    monkeypatch.setenv("REGRAFT_STRICT", "1")
    case = SFT.but(arguments={"compute_loss_func": squared}, options={"loss_type": "nll"})
    _, patched = same_run(case, "stock")
    assert "squared, the compute_loss_func, takes the full logits" in said(patched)


def test_metrics_get_the_real_logits():
    def metrics(prediction):
        return {"spread": float(prediction.predictions.std())}

    case = SFT.but(evaluate=True, arguments={"compute_metrics": metrics}, options={"loss_type": "nll"})
    stock, _ = same_run(case, {"<1.15": "packed+stock", ">=1.15": "packed"})
    assert stock.logs[-1]["eval_spread"] > 0


def test_a_subclass_that_adds_a_term_on_the_outputs_gets_them(tmp_path):
    def subclass(trainer):
        class Penalised(trl.SFTTrainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
                return loss * (1 + outputs.logits.square().mean())

        trainer.__class__ = Penalised

    both(SFT.with_options(loss_type="nll"), subclass, tmp_path)


@pytest.mark.parametrize("options", [{}, FLAT], ids=["padded", "padding-free"])
def test_a_hook_in_the_layers_sees_stocks_rows(options, tmp_path):
    shapes = []

    def watch(trainer):
        layer = trainer.model.get_decoder().layers[0]
        layer.register_forward_hook(lambda _, args, __: shapes.append(args[0].shape))

    _, patched = both(SFT.with_options(**options), watch, tmp_path)
    assert shapes[:2] == shapes[2:] and "packed" not in tier(patched)
    assert "a forward hook" in said(patched)


@models_loss
def test_a_models_own_loss_function_is_used():
    def weighted(logits, labels, **_):
        weight = torch.ones(logits.shape[-1]).index_fill(0, torch.tensor([1]), 9.0)
        return torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], weight)

    runs = []
    for patched in (False, True):
        model = load_model(SFT)
        model.loss_function = weighted
        runs.append(train(SFT.but(arguments={"model": model}, options={"loss_type": "nll"}), patched=patched))
    assert differences(*runs) == [] and "the model's loss_function" in said(runs[1])


@models_loss
def test_a_z_loss_is_found_and_kept():
    traits = {"attn_layer_indices": [0, 1], "mamba_n_heads": 8, "z_loss_coefficient": 1e-4}
    _, patched = same_run(SFT.but(model_type="bamba", traits=traits, options={"loss_type": "nll"}), "stock")
    assert "not the plain cross-entropy" in said(patched)
