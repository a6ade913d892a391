"""Random combinations of what the other suites try one at a time: family, options, data and batching."""

import random

from transformers import CONFIG_MAPPING

from parity.checks import TRL, tier_on
from parity.test_options import variants
from parity.traits import FAMILIES, IMAGES, PROMPT_TUNING
from regraft.trainers import TRAINERS
from regraft.trials import Case
from regraft.trials.data import hash_reward, make_rows

PATCHED = [
    patch.name
    for spec in TRAINERS.values()
    for patch in spec.patches
    if patch.name == spec.name and patch.rules_for({"trl": str(TRL)})
]

LOOP = [
    {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}},
    {"max_grad_norm": 0.3},
    {"weight_decay": 0.2},
    {"logging_steps": 2},
    {"dataloader_drop_last": True},
]
LORA = [{}, {}, {"r": 2, "lora_alpha": 16}, {"use_rslora": True}, {"use_dora": True}]


def length_reward(completions, **_):
    return [len(str(completion)) % 3 for completion in completions]


def draw_case(trainer, draw: random.Random):
    """A case, and whether each of its parts is packed when tried alone."""
    usable = [
        family
        for family in FAMILIES
        if family.model_type in CONFIG_MAPPING
        and family.trait not in (IMAGES, PROMPT_TUNING)
        and trainer not in family.refusals
        and family.suits(trainer)
    ]
    family = draw.choice(usable)
    chosen = draw_variants(trainer, draw)
    options = {name: value for each in draw.sample(LOOP, draw.randint(0, 2)) for name, value in each.items()}
    for option, variant in chosen:
        options |= {**variant.beside, option: variant.value}
    generations = options.get("num_generations") or draw.choice([2, 3, 4])
    case = Case(
        trainer,
        family.model_type,
        dict(family.traits),
        attention=family.attention,
        lora=family.lora and not any(variant.full for _, variant in chosen) and draw.random() < 0.7,
        lora_options=draw.choice(LORA),
        prompt=draw.choice([(6, 24), (1, 4), (12, 12), (2, 40)]),
        completion=draw.choice([(1, 12), (1, 3), (4, 20)]),
        chat=draw.random() < 0.3,
        batch=draw.choice([2, 3, 4, 6, 8]),
        accumulation=draw.choice([1, 2, 2, 3, 4]),
        generations=generations,
        steps=draw.choice([2, 2, 3]),
        seed=draw.randrange(1000),
        evaluate="eval_strategy" in options or draw.random() < 0.25,
        options=options,
    )
    if case.spec.samples:
        case.traits.pop("output_router_logits", None)  # `generate` fails with it
        whole_groups = case.evaluate or case.batch * case.accumulation % generations
        case = case.but(batch=generations * draw.choice([1, 2])) if whole_groups else case
        case = case.but(rewards=[hash_reward(draw.choice([2, 4])), length_reward])
    tiers = [family.tier_with(trainer), *(variant.tier for _, variant in chosen)]
    return with_drawn_rows(case, draw), all(tier_on(TRL, tier) == "packed" for tier in tiers)


def draw_variants(trainer, draw):
    """A loss type half of the time, and up to four other options."""
    known = [(option, variant) for option, variant in variants(trainer) if variant.refusal is None]
    losses = [each for each in known if each[0] == "loss_type"]
    others = [each for each in known if each[0] != "loss_type"]
    chosen = draw.sample(others, min(len(others), draw.randint(1, 4)))
    return draw.sample(losses, bool(losses) and draw.random() < 0.5) + chosen


def with_drawn_rows(case, draw):
    """Half of the time, a data set that ends inside a step, and whose prompts recur."""
    if draw.random() < 0.5:
        return case
    rows = make_rows(case, case.batch * case.accumulation + draw.randint(1, 5), case.seed)
    for row in draw.sample(rows, len(rows) // 2):
        row["prompt"] = draw.choice(rows)["prompt"]
    return case.but(rows=rows)
