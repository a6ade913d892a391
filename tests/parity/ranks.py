"""For `ranks.py`: train a job, LAUNCH:SCENARIO, stock and patched, and say what this rank saw."""

import functools
import importlib
import os
from contextlib import ExitStack
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from transformers import TrainerCallback
from transformers.integrations import is_deepspeed_zero3_enabled

from parity.checks import TRAINERS, tier
from parity.failing import running_out
from parity.traits import DELTA_NET
from parity.vision import with_images
from regraft.engine import memory
from regraft.engine.kernels import tiling
from regraft.engine.scoring import buckets
from regraft.trials import Case, build, differences, measure
from regraft.trials.data import EOS
from regraft.trials.models import model_folder
from regraft.trials.training import trained_weights

RANK = int(os.environ.get("RANK", 0))
WRAPPERS = {"ddp": "DistributedDataParallel", "fsdp2": "FSDPModule", "zero2": "DeepSpeedEngine"}
WRAPPERS["zero3"] = WRAPPERS["zero2"]
CHECKPOINTING = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
REENTRANT = CHECKPOINTING | {"gradient_checkpointing_kwargs": {"use_reentrant": True}}


def equal_rewards_on_second_rank(completions, **_):
    return [0.0 if RANK else float(len(text) % 5) for text in completions]


def mask_everything_on_second_rank(trainer):
    if RANK:
        trainer.generation_config.suppress_tokens = [EOS]


def reward_knowing_that_the_second_rank_is_masked(completion_ids, **_):
    assert not (RANK and any(EOS in ids for ids in completion_ids))
    return [float(sum(ids) % 5) for ids in completion_ids]


def mix_rows_on_second_rank(trainer):
    """Here, and only here, tokens see their neighbours outside attention, so packing is not exact."""

    def mix(module, inputs, output):
        return output + 0.5 * torch.nn.functional.pad(output, (0, 0, 1, -1))

    if RANK:
        trainer.model.get_decoder().layers[0].mlp.register_forward_hook(mix)


def pool_long_rows(trainer):
    """The probe's rows are too short to show it."""
    mlp = trainer.model.get_decoder().layers[0].mlp

    class Pooling(type(mlp)):
        def forward(self, states):
            return super().forward(states) + states.mean(1, keepdim=True) * (states.shape[1] > 30)

    mlp.__class__ = Pooling


def score_on_first_rank_alone(trainer):
    """Its call is the model's first, so the probe runs while the other rank does not."""

    class Scoring(TrainerCallback):
        def on_train_begin(self, *_, **__):
            ids = torch.arange(4, 28).view(2, 12)
            score = (
                getattr(trainer, "_get_per_token_logps_and_entropies", None) or trainer._get_per_token_logps
            )
            with torch.no_grad():
                score(trainer.model, ids, torch.ones_like(ids), 6)

    if not RANK and not trainer.is_fsdp_enabled and not is_deepspeed_zero3_enabled():  # there stock waits too
        trainer.add_callback(Scoring)


def clamp_gradients_on_second_rank(trainer):
    for weight in trainer.model.parameters() if RANK else ():
        if weight.requires_grad:
            weight.register_hook(lambda gradient: gradient.clamp(-1e-2, 1e-2))


def second_rank_runs_out(where):
    return lambda trainer: running_out(trainer, where) if RANK else None


# Each is a case, a change to its trainer, and the tier that both ranks must use, or each.
SCENARIOS = {
    **{
        f"{name}-lora": (Case(name, options={"beta": 0.1} if spec.has_reference else {}), None, "packed")
        for name, spec in TRAINERS.items()
    },
    **{
        f"{name}-full": (Case(name, lora=False, options=CHECKPOINTING), None, "packed")
        for name in TRAINERS
        if name != "rloo"
    },
    "small-batches": (Case("grpo", batch=2, accumulation=4), None, "packed"),
    "small-batches-full": (
        Case("grpo", batch=2, accumulation=4, lora=False, options=REENTRANT),
        None,
        "packed",
    ),
    "off-policy": (Case("grpo").with_options(steps_per_generation=4, learning_rate=0.2), None, "packed"),
    "no-advantage": (Case("grpo", lora=False, rewards=[equal_rewards_on_second_rank]), None, "packed"),
    "nothing-to-score": (
        Case("grpo", lora=False, rewards=[reward_knowing_that_the_second_rank_is_masked]).with_options(
            mask_truncated_completions=True
        ),
        mask_everything_on_second_rank,
        "packed",
    ),
    "hybrid": (Case("dpo", "qwen3_5_text", DELTA_NET, steps=1, options=CHECKPOINTING), None, "packed"),
    "images": (
        with_images(Case("grpo", "llava", batch=2, accumulation=4, steps=1)),
        None,
        "packed",
    ),
    "other-tier": (Case("dpo"), mix_rows_on_second_rank, ("packed", "rows")),
    "live-check": (Case("grpo", batch=2, accumulation=4, prompt=(31, 40)), pool_long_rows, "rows"),
    "alone": (Case("grpo"), score_on_first_rank_alone, "packed"),
    "gradient-hook": (Case("grpo", batch=2, accumulation=4), clamp_gradients_on_second_rank, "packed"),
    "fused-lora": (Case("dpo", "qwen3", options=CHECKPOINTING), None, "packed"),
    "fused-dora": (Case("sft", lora_options={"use_dora": True}, options=CHECKPOINTING), None, "packed"),
    "fused-rollouts": (Case("grpo", "qwen3", lora=False, options=REENTRANT), None, "packed"),
    "torchs-checkpoints": (Case("sft", "qwen3", options=CHECKPOINTING), None, "packed"),
    "long-row": (Case("sft", lora=False, options=CHECKPOINTING), None, "packed"),
    "one-row": (
        Case("grpo", batch=1, accumulation=4, prompt=(40, 48), options=CHECKPOINTING),
        None,
        "packed",
    ),
}
WITH_SPARE_MEMORY = {
    "joined": (Case("kto", batch=2, accumulation=3, steps=3), None, "packed"),
    "replayed": (Case("dpo", batch=2, steps=4, options=CHECKPOINTING), None, "packed"),
    "replayed-full": (Case("sft", accumulation=1, steps=4, lora=False, options=REENTRANT), None, "packed"),
    "joined-on-one-rank": (Case("dpo", batch=2, steps=3), clamp_gradients_on_second_rank, "packed"),
    "out-of-memory": (
        Case("dpo", batch=2, accumulation=3, steps=3, options=CHECKPOINTING),
        second_rank_runs_out("backward"),
        "packed",
    ),
    "out-of-memory-full": (
        Case("sft", accumulation=1, steps=3, lora=False, options=REENTRANT),
        second_rank_runs_out("backward"),
        "packed",
    ),
    "out-of-memory-forward": (Case("dpo", steps=3, lora=False), second_rank_runs_out("reference"), "packed"),
}
SCENARIOS |= WITH_SPARE_MEMORY
# A CPU has no kernel for the MLP.
AS_GPU = {"fused-lora", "fused-dora", "fused-rollouts", "torchs-checkpoints", "long-row", *WITH_SPARE_MEMORY}


def launch_options(launch):
    if launch.startswith("zero"):
        zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 0}
        zero = {"stage": 2} if launch == "zero2" else zero
        automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        config = {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
        return {"deepspeed": config | dict.fromkeys(automatic, "auto")}
    if launch == "fsdp2":
        return {"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": 2, "fsdp_version": 2}}
    return {}


@functools.cache
def allow_fsdp_on_a_cpu():
    """FSDP2 works over gloo, but accelerate chooses it for accelerators only."""
    initialise = AcceleratorState.__init__

    def initialise_as_fsdp(self, *arguments, fsdp_plugin=None, **options):
        initialise(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if plugin := fsdp_plugin or vars(self).get("fsdp_plugin"):
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, plugin

    AcceleratorState.__init__ = initialise_as_fsdp
    os.environ["FSDP_VERSION"] = "2"


def run_scenario(name, launch, folder):
    case, change, tiers = SCENARIOS[name]
    expected = tiers if isinstance(tiers, str) else tiers[RANK]
    runs, options = [], launch_options(launch)
    if name == "torchs-checkpoints" and launch == "fsdp2":
        options["fsdp_config"] |= {"activation_checkpointing": True}
        options["gradient_checkpointing"] = False
    for patched in (False, True):
        built = build(case.with_options(**options), folder / "output", patched=patched)
        if change:
            change(built.trainer)
        runs.append(measure(built))
    trainer, report = built.trainer, built.report
    weights = [None] * dist.get_world_size()
    dist.all_gather_object(weights, trained_weights(trainer.model))
    said = " ".join(report["layers"].notes) if "layers" in report else ""
    kinds = "norms, rotary embedding" + ", gated MLPs" * (name in AS_GPU)
    is_fused = f"fused: {kinds}" + ", LoRA" * (name in AS_GPU and case.lora and launch != "zero3") in said
    is_tiled = ("run in tiles" in said) == (name == "long-row" and launch != "zero3" and not RANK)
    spends = name in AS_GPU and launch == "ddp" and not (RANK and name == "joined-on-one-rank")
    assert ("passes with spare memory" in report[case.trainer].counts) == spends
    replays = report["spare-memory"].counts.get("passes replayed") if "spare-memory" in report else 0
    assert bool(replays) == (spends and "replayed" in name)
    ran_out = "gpu" in report and any("ran out of memory" in note for note in report["gpu"].notes)
    assert ran_out == (spends and RANK == 1 and name.startswith("out-of-memory"))
    assert ("prompts shared by passes" in report[case.trainer].counts) >= (
        name == "one-row" and launch == "ddp"
    )
    memory._accounts.clear()  # a share that has run out stays lowered
    return {
        "ranks": trainer.accelerator.num_processes,
        "wrapped": WRAPPERS[launch] in [base.__name__ for base in type(trainer.model_wrapped).__mro__],
        "differences": differences(*runs),
        "equal weights": torch.equal(*weights),
        "tier": "as expected" if tier(built) == expected else str(report[case.trainer]),
        "fused": "as expected" if is_fused and is_tiled else said,
    }


def save_models(job):
    """Once the ranks have met, only the first one saves a model."""
    case = SCENARIOS[job.partition(":")[2]][0]
    model_folder(case), model_folder(case.but(seed=case.seed + 1))


def run_job(job, folder):
    launch, name = job.split(":")
    if launch == "fsdp2":
        allow_fsdp_on_a_cpu()
    if launch.startswith("zero"):
        importlib.import_module("deepspeed").init_distributed("gloo")  # accelerate does not, on a CPU
    with ExitStack() as stack:
        if name in AS_GPU:
            stack.enter_context(mock.patch.dict(os.environ, REGRAFT_AS_GPU="1"))
        stack.enter_context(mock.patch.object(buckets, "CAPTURE_COST", 0.1 if "replayed" in name else 1000))
        if name == "long-row" and not RANK:
            stack.enter_context(mock.patch.multiple(tiling, TILE=16, LONG_ROW=32))
        return run_scenario(name, launch, folder)
