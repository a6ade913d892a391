"""The model and data that are counted: as deep as Qwen3-0.6B, and narrow enough for a CPU."""

import importlib.util
import random
from typing import Any

import torch
import transformers

from regraft.tools.bench import images
from regraft.tools.bench.shapes import Shape
from regraft.trainers import TRAINERS
from regraft.trials import Case
from regraft.trials.data import EOS, PAD, word

LAYERS, HIDDEN, RANK, VOCABULARY = 28, 64, 16, 1009
ROWS = 8
SHAPE = Shape(LAYERS, HIDDEN, HIDDEN, 3 * HIDDEN, False, HIDDEN // 2, HIDDEN // 2, VOCABULARY)
PREDICTED_RUNS = ("grpo", "dpo", "packed_sft", "dropout_grpo", "dropout_packed_sft")
# Runs of regraft in which spare memory buys something else than the activations of all layers.
RECOMPUTED, REPLAYED, JOINED = "recomputed", "replayed", "joined"
TIMED_RUNS = (*PREDICTED_RUNS, f"{REPLAYED}_dpo", f"{JOINED}_dpo")
DESCRIPTION = (
    f"Qwen3 of {LAYERS} layers and width {HIDDEN}, bfloat16, LoRA of rank {RANK} on all linear layers, "
    f"gradient checkpointing, batches of {ROWS}"
)


def case(run: str, layers: int, attention: str = "sdpa", rows: int = ROWS) -> Case:
    """`run` is a trainer, after `dropout_` for TRL's default LoRA dropout and `packed_` for packing."""
    *variants, trainer = run.split("_")
    found = Case(
        trainer,
        vocabulary=VOCABULARY,
        lora_options={"r": RANK, "init_lora_weights": True, "lora_dropout": 0.05 * ("dropout" in variants)},
        completion=(1, 5),
        rows=_rows(trainer),
        rewards=[_alternating],
        batch=rows,
        accumulation=3 if JOINED in variants else 1,
        generations=rows,
        seed=42,
        options={"bf16": True, "use_cpu": True, "gradient_checkpointing": True, "learning_rate": 1e-6},
        arguments={"model": _model(layers, attention, TRAINERS[trainer].classifies)},
    )
    if found.spec.has_teacher:
        found = found.but(arguments={**found.arguments, "teacher_model": _model(layers, attention, False)})
    if "packed" in variants:
        return found.but(batch=1).with_options(packing=True, max_length=15 * rows, completion_only_loss=False)
    return found


def part_of(run: str, part: str) -> str:
    """A part's name, with the variants of the run that it is from."""
    return "_".join([*run.split("_")[:-1], part])


def other_models(layers: int) -> dict[str, Case]:
    """GRPO on a hybrid with a convolution in every other layer and, with pillow, on a vision model."""
    widths = {"intermediate_size": 3 * HIDDEN, "num_attention_heads": 2, "num_key_value_heads": 1}
    base = case("grpo", 1).but(arguments={}, hidden=HIDDEN, layers=layers, dtype="bfloat16", prompt=(7, 14))
    base = base.with_options(generation_kwargs={"suppress_tokens": [EOS, VOCABULARY - 1]})  # none ends early
    layer_types = {
        "layer_types": ["conv", "full_attention"] * (layers // 2),
        "block_auto_adjust_ff_dim": False,
    }
    found = {"hybrid": base.but(model_type="lfm2", traits=widths | layer_types)}
    if importlib.util.find_spec("PIL"):
        vision = base.but(model_type=images.MODEL_TYPE, traits=widths | {"head_dim": HIDDEN // 2})
        seeing = images.with_images(vision, side=2 * images.PATCH, encoder_layers=layers)
        found["images"] = seeing.but(options=base.options)
    return found


def _model(layers: int, attention: str, classifies: bool) -> Any:
    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=3 * HIDDEN,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=HIDDEN // 2,
        pad_token_id=PAD,
        eos_token_id=EOS,
        num_labels=1,
    )
    torch.manual_seed(0)
    kind = transformers.Qwen3ForSequenceClassification if classifies else transformers.Qwen3ForCausalLM
    model = kind(config).to(torch.bfloat16)
    model.config._attn_implementation = attention  # loading would refuse flash on a CPU
    return model


def _rows(trainer: str) -> list[dict[str, Any]]:
    draw, rows = random.Random(0), []

    def text(shortest: int, longest: int) -> str:
        return "".join(
            f" {word(draw.randrange(3, VOCABULARY))}" for _ in range(draw.randint(shortest, longest))
        )

    for index in range(3 * ROWS):
        row: dict[str, Any] = {"prompt": text(7, 14).strip()}
        for column in TRAINERS[trainer].columns:
            row[column] = index % 2 == 0 if column == "label" else text(2, 8)
        rows.append(row)
    return rows


def _alternating(completions: list[Any], **_: object) -> list[float]:
    """Every row has an advantage, so none is skipped."""
    return [float(index % 2) for index in range(len(completions))]
