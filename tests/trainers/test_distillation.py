"""Distillation: the student and every teacher are packed, and TRL's own divergence reads their states."""

import sys
from unittest.mock import Mock

import pytest
import torch
import transformers

import regraft
from parity.checks import TRAINERS, held_to, same_run, tier
from parity.test_live_check import on_long_rows, with_mlps
from parity.vision import with_images
from regraft.engine.probe import live
from regraft.tools.bench import agents
from regraft.trainers.distillation import SPEC, views
from regraft.trials import Case, build, differences, measure, train
from regraft.trials.data import EOS, make_rows
from regraft.trials.models import load_model, model_folder
from regraft.upstream import releases

pytestmark = pytest.mark.skipif(SPEC.name not in TRAINERS, reason="distillation is stock on this release")
several = pytest.mark.skipif(not releases.has(views.SEVERAL_TEACHERS), reason="this release has one teacher")

CASE = Case(SPEC.name, steps=1, options={"pad_to_multiple_of": 8})


def counts(run):
    return run.report[SPEC.name].counts


def changed_alike(case, change, folder):
    """The patched run, which must be stock's after `change(trainer)`."""
    runs = []
    for patched in (False, True):
        run = build(case, folder, patched=patched)
        change(run.trainer)
        runs.append(measure(run))
    assert differences(*runs) == []
    return run


def teacher_of(trainer):
    return trainer.teacher_models[None] if releases.has(views.SEVERAL_TEACHERS) else trainer.teacher_model


def test_both_models_compute_a_shared_prefix_once_and_are_checked():
    rows = [{"prompt": "t9 t8 t7 t6 " * 20 + row["prompt"]} for row in make_rows(CASE, 8, seed=0)]
    stock, patched = same_run(CASE.but(rows=rows, teacher={"model_type": "llama", "hidden": 48}))
    assert len(stock.completions[0]) == 8 and len({len(row) for row in stock.completions[0]}) > 2
    assert (
        counts(patched)["packed passes of the student"]
        == counts(patched)["packed passes of the teacher"]
        == 2
    )
    assert counts(patched)["computed tokens"] < 0.4 * counts(patched)["padded tokens"]
    assert counts(patched).get("divergences without padding", 0) == 2 * releases.has(views.PROJECTS_PADDING)
    assert patched.report[live.TOPIC].counts == {"agreed": 3}  # the decoder, the student and the teacher


@pytest.mark.slow
@pytest.mark.parametrize(
    "teacher",
    [
        {"model_type": "gemma2", "traits": {"final_logit_softcapping": 1.0, "sliding_window": 6}},
        {"model_type": "cohere", "traits": {"logit_scale": 0.3}, "hidden": 16},
        {"model_type": "mixtral", "traits": {"output_router_logits": True}},
        {"model_type": "lfm2", "traits": {"layer_types": ["conv", "full_attention"]}},
        {"model_type": "gpt2"},
        {"model_type": "mamba", "layers": 3},
    ],
    ids=lambda teacher: teacher["model_type"],
)
def test_a_teacher_of_another_family(teacher):
    same_run(CASE.but(teacher=teacher, lora=False))


def test_a_teacher_that_cannot_be_packed_is_named_and_leaves_the_student_packed():
    _, patched = same_run(CASE.but(teacher={"model_type": "bloom"}), "packed+stock")
    assert counts(patched)["packed passes of the student"] == counts(patched)["stock"] == 2
    assert any(
        note.startswith("tier: stock, because in the teacher, ") for note in patched.report[SPEC.name].notes
    )


def test_the_live_check_sees_in_a_teacher_what_the_probe_cannot(tmp_path, caplog):
    case = CASE.but(prompt=(31, 40))
    run = changed_alike(case, lambda trainer: with_mlps(teacher_of(trainer), on_long_rows), tmp_path)
    assert "in the teacher, at step 1 the live check found that its log-probs differ" in caplog.text
    assert counts(run)["packed passes of the student"] == counts(run)["stock"] == 2


def test_a_hook_on_a_teacher_is_said_to_cost_only_its_packing(tmp_path, caplog):
    def pooling(_, __, states):
        return states + states.mean(1, keepdim=True)

    run = changed_alike(
        CASE, lambda trainer: teacher_of(trainer).model.norm.register_forward_hook(pooling), tmp_path
    )
    assert (
        "a forward hook on model.norm, in the teacher, these optimizations are off: packing." in caplog.text
    )
    assert counts(run)["packed passes of the student"] == counts(run)["stock"] == 2
    assert run.report["distillation-rollouts"].counts["packed"] == 1


@several
def test_each_of_several_teachers_reads_its_own_rows():
    rows = [row | {"teacher_id": "ab"[index % 3 > 0]} for index, row in enumerate(make_rows(CASE, 8, seed=0))]

    def case():
        teachers = {
            "a": load_model(CASE.of_teacher()),
            "b": load_model(CASE.but(model_type="llama", hidden=48)),
        }
        return CASE.but(rows=rows, arguments={"teacher_model": teachers})

    _, patched = held_to(train(case(), patched=False), case(), "packed", {})
    assert all(counts(patched)[f"packed passes of the teacher {name!r}"] for name in "ab")
    assert patched.logs[0]["teacher/a/jsd"] != patched.logs[0]["teacher/b/jsd"]


@pytest.mark.slow
@pytest.mark.usefixtures("as_gpu")
def test_a_quantised_student_and_teacher():
    pytest.importorskip("bitsandbytes")
    base, settings = CASE.but(hidden=64), transformers.BitsAndBytesConfig(load_in_4bit=True)

    def case():
        student, teacher = (
            transformers.AutoModelForCausalLM.from_pretrained(
                model_folder(each), quantization_config=settings, device_map={"": "cpu"}, dtype=torch.float32
            )
            for each in (base, base.of_teacher())
        )
        for module in teacher.modules():  # its kernel for inference on some CPUs rounds to bfloat16
            vars(module).update(dict.fromkeys(vars(module).keys() & {"support_avx512bf16_for_cpu"}, False))
        return base.but(arguments={"model": student, "teacher_model": teacher})

    held_to(train(case(), patched=False), case(), "packed", {})


@pytest.mark.skipif(not releases.has(f">={views.TOOLS_SINCE}"), reason="this release has no tools")
def test_tool_turns_keep_their_kv_cache_and_their_results_are_not_trained_on():
    case = agents.episodes(CASE.but(accumulation=1, vocabulary=512), turns=3, reply=4)
    stock, patched = held_to(
        train(agents.with_tool(case), patched=False), agents.with_tool(case), "packed", {}
    )
    assert (
        stock.logs[0]["tools/call_frequency"] == 2
        and not stock.trainer._buffered_inputs[0]["tool_mask"].all()
    )
    assert patched.report["distillation-rollouts"].counts["turns that kept their KV cache"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl", "gemma3"])
def test_rows_with_images(family):
    same_run(with_images(CASE.but(model_type=family, lora=False, options={}), counts=(1, 2)))


def test_with_vllm_its_completions_are_packed_and_the_summary_says_who_generates(tmp_path, capsys):
    def generate(prompts, **_):
        completions = [[*range(10 + row, 12 + 2 * row), EOS] for row in range(len(prompts))]
        return prompts, completions, *[None] * (3 if releases.has(">=1.17.0") else 2)

    def use_vllm(trainer):
        trainer.use_vllm = trainer.args.use_vllm = True
        trainer.vllm_generation, trainer._last_loaded_step = Mock(generate=generate), -1

    run = changed_alike(CASE, use_vllm, tmp_path)
    assert (
        tier(run) == "packed"
        and "the faster decoder, CUDA graphs (vLLM generates)" in capsys.readouterr().err
    )


def wrap_the_states(trainer, monkeypatch):
    class Pooling(type(trainer)):
        def _get_last_hidden_state(self, *arguments, **options):
            states = super()._get_last_hidden_state(*arguments, **options)
            return states + states.mean(1, keepdim=True)

    trainer.__class__ = Pooling


def read_the_states(trainer, monkeypatch):
    class Penalised(type(trainer)):
        def compute_loss(self, model, inputs, **options):
            rows = inputs["completion_ids"], inputs["completion_mask"]
            more = [{}] * releases.has(">=1.21.0")  # the images
            states = self._get_last_hidden_state(model, *rows, rows[0].shape[1] - 1, *more)
            return super().compute_loss(model, inputs, **options) + states.mean()

    trainer.__class__ = Penalised


def replace_the_divergence(trainer, monkeypatch):
    module = sys.modules[type(trainer).__module__]
    monkeypatch.undo()
    stock = module._chunked_divergence_loss

    def pooling(student, *arguments, **options):
        return stock(student + student.mean(1, keepdim=True), *arguments, **options)

    monkeypatch.setattr(module, "_chunked_divergence_loss", pooling)


@pytest.mark.parametrize(
    ("change", "culprit", "expected"),
    [
        (wrap_the_states, "Pooling._get_last_hidden_state", "stock"),
        (read_the_states, "Penalised.compute_loss", "packed+stock"),
        (replace_the_divergence, "pooling", "stock"),
    ],
)
def test_the_users_code_that_reads_padding_gets_stocks_states(change, culprit, expected, tmp_path, caplog):
    with pytest.MonkeyPatch.context() as monkeypatch:
        run = changed_alike(CASE, lambda trainer: change(trainer, monkeypatch), tmp_path)
    assert tier(run) == expected and culprit in caplog.text


@pytest.mark.slow
def test_under_autocast_a_check_without_gradients_leaves_the_pass_its_gradients(tmp_path):
    """The second step's check has none, and casts the weights in the autocast block of the pass."""
    run = build(CASE.but(lora=False, accumulation=1, steps=2).with_options(bf16=True), tmp_path, patched=True)
    without = []

    class Looking(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            without.append([name for name, weight in model.named_parameters() if weight.grad is None])

    run.trainer.add_callback(Looking)
    assert tier(measure(run)) == "packed" and without == [[], []]
    assert run.report[live.TOPIC].counts == {"agreed": 6}


@pytest.mark.slow
def test_a_compiled_teacher_runs_stock_and_says_so(tmp_path, caplog):
    case = CASE.but(accumulation=1, layers=1)
    run = changed_alike(case, lambda trainer: teacher_of(trainer).compile(backend="eager"), tmp_path)
    assert tier(run) == "packed+stock" and "in the teacher, the model is compiled" in caplog.text


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("lora", [True, False])
def test_on_the_simulated_device(lora, references, simulator, monkeypatch):
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    case = Case(
        SPEC.name, "qwen3", lora=lora, completion=(1, 32), teacher={"model_type": "llama", "hidden": 64}
    )
    _, patched = same_run(case.with_options(gradient_checkpointing=True, beta=0.5))
    assert patched.trainer.model.device.type == "cuda"
    assert patched.report["distillation-rollouts"].counts["replayed steps"] > 10


def test_it_is_imported_from_regraft():
    assert regraft.DistillationTrainer.__module__ == "trl.trainer.distillation_trainer"
    assert {regraft.report()[patch.name].state for patch in SPEC.patches} == {"applied"}
