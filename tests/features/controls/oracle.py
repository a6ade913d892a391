"""GRPO's update worked out apart from TRL and regraft: one row at a time, with a plain forward pass."""

import dataclasses
import statistics
from dataclasses import dataclass, field
from importlib import metadata

import torch
import transformers
import trl
from packaging.version import Version
from peft import LoraConfig, get_peft_model

from regraft.trials import Case, build, measure
from regraft.trials.data import make_rows, make_tokenizer
from regraft.trials.models import load_model

RELEASE = Version(metadata.version("trl"))
TRL_FIELDS = {known.name for known in dataclasses.fields(trl.GRPOConfig)}
SIZE, RATE = 4, 0.02  # rows in a group; the trials' learning rate
VARIED, OTHER, FLAT = [0.0, 1.0, 0.0, 3.0], [2.0, 0.0, 1.0, 1.0], [1.0] * SIZE
LOSS_TYPES = ["grpo", "bnpo", "dr_grpo", *(["dapo"] if Version("0.22") <= RELEASE else [])]
EVERYTHING = {
    **dict.fromkeys(
        ["decoupled_rewards", "skip_zero_advantage", "defer_rerolling", "dynamic_sampling"], True
    ),
    **dict.fromkeys(["async_grpo_prefetch", "mask_truncated_completions"], True),
    "advantage_clip": 1.2,
    "replay_buffer_size": 2,
    "ref_model_ema_alpha": 0.3,
    "tis_threshold": 1.01,
    "off_policy_mask_threshold": 0.01,
}
TOKENIZER = make_tokenizer(128)
_backward = {"divisor": 1}  # transformers 5.4 has accelerate divide by the accumulation steps once more


@dataclass
class Row:
    number: int  # of the prompt in the data set
    prompt: list[int]
    completion: list[int]
    reward: float


@dataclass
class Record(transformers.TrainerCallback):
    """What a run sampled, call by call, and its trained weights before each step and after the last."""

    calls: list[list[Row]] = field(default_factory=list)
    weights: list[dict] = field(default_factory=list)
    rank: int = 0

    def reward(self, prompts, completion_ids, scores, number, **_):
        rewards = [table[index % SIZE] for index, table in enumerate(scores, self.rank * len(scores))]
        prompt_ids = TOKENIZER(prompts)["input_ids"]
        self.calls.append(list(map(Row, number, prompt_ids, map(list, completion_ids), rewards)))
        return rewards

    def on_train_begin(self, *_, model, **__):
        self.on_step_end(model=model)

    def on_step_end(self, *_, model, **__):
        self.weights.append({n: w.detach().clone() for n, w in model.named_parameters() if w.requires_grad})

    @property
    def prompts(self):
        return [[row.number for row in call[::SIZE]] for call in self.calls]

    def update(self, step):
        before, after = self.weights[step : step + 2]
        return torch.cat([(after[name] - before[name]).flatten() for name in before])


def scripted(tables, steps=1, **options):
    """A case whose prompts come in order, two a step, and whose groups get the given rewards."""
    case = Case("grpo", steps=steps)
    prompts = make_rows(case, len(tables), seed=1)
    rows = [row | {"scores": tables[number], "number": number} for number, row in enumerate(prompts)]
    plain = {"shuffle_dataset": False, "loss_type": "grpo"}
    if "use_bias_correction_kl" in TRL_FIELDS:
        plain["use_bias_correction_kl"] = False
    return case.but(rows=rows, options=plain | options)


def prepare(case, folder, patched=True):
    record = Record()
    run = build(case.but(rewards=[record.reward, *case.rewards]), folder, patched=patched)
    run.trainer.add_callback(record)
    _backward["divisor"] = run.trainer.accelerator.gradient_accumulation_steps
    return run, record


def observe(case, folder, patched=True, **train_arguments):
    run, record = prepare(case, folder, patched)
    return measure(run, **train_arguments), record


def always_sample(trainer, completions):
    """In place of `generate`: row i gets `completions[i]`."""
    own, width = trainer.model.generate, max(map(len, completions))
    padded = torch.tensor([ids + [TOKENIZER.pad_token_id] * (width - len(ids)) for ids in completions])

    def generate(input_ids, **options):
        if "logits_processor" in options:
            return own(input_ids=input_ids, **options)  # the fast path's rehearsal
        return torch.cat([input_ids, padded[: len(input_ids)]], dim=1)

    trainer.model.generate = generate


def z_scores(values):
    return [(value - statistics.mean(values)) / (statistics.stdev(values) + 1e-4) for value in values]


def group_advantages(rows):
    return [z for at in range(0, len(rows), SIZE) for z in z_scores([r.reward for r in rows[at : at + SIZE]])]


def policy(case, weights=None):
    """The model with these trained weights; without any, the base model."""
    model = load_model(case)
    if case.lora and weights:
        model = get_peft_model(
            model, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | case.lora_options)
        )
    assert not model.load_state_dict(weights or {}, strict=False).unexpected_keys
    return model


def logps(model, row):
    logits = model(input_ids=torch.tensor([row.prompt + row.completion])).logits[0, len(row.prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(row.completion)), row.completion]


def expected_update(case, weights, rows, advantages=None, *, old=None, reference=None, factors=None):
    """One SGD step on `rows` alone. `old` and `factors` have one entry a row."""
    model, beta = policy(case, weights), case.options.get("beta", 0.0)
    reference = policy(case, reference) if beta else None
    terms = []
    for index, (row, advantage) in enumerate(zip(rows, advantages or group_advantages(rows), strict=True)):
        new = logps(model, row)
        ratio = (new - (old[index] if old and old[index] is not None else new).detach()).exp()
        term = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) * (
            factors[index] if factors else 1
        )
        if beta:
            gap = logps(reference, row).detach() - new
            term = term + beta * (gap.exp() - gap - 1)
        terms.append(term)
    total = sum(term.sum() for term in terms)
    loss = {
        "grpo": sum(term.mean() for term in terms) / len(rows),
        "dr_grpo": total / (len(rows) * case.completion[1]),
        "bnpo": total / sum(map(len, terms)),
        "dapo": total / sum(map(len, terms)),
    }[case.options["loss_type"]]
    named = dict(model.named_parameters())
    gradients = torch.autograd.grad(loss / _backward["divisor"], [named[name] for name in weights])
    return torch.cat([gradient.flatten() for gradient in gradients]) * -case.options.get(
        "learning_rate", RATE
    )


def error(update, expected):
    return ((update - expected).norm() / expected.norm()).item()


def assert_update(update, expected, unlike):
    """`unlike` is what the update would be if the control did nothing."""
    assert error(update, expected) < 1e-3
    assert error(update, unlike) > 1e-2


def logged(run, name):
    return [entry.get(f"controls/{name}") for entry in run.logs]
