import pytest
from peft import PromptTuningConfig
from transformers import CONFIG_MAPPING

from parity.checks import TRAINERS, same_run_or_refusal
from parity.traits import FAMILIES, IMAGES, PROMPT_TUNING
from parity.vision import with_images
from regraft.trials import Case


def cases():
    quick = [family for family in FAMILIES if family.quick]
    for family in FAMILIES:
        for trainer in filter(family.suits, TRAINERS):
            by_default = family.quick and trainer == list(TRAINERS)[quick.index(family) % 3]
            marks = () if by_default else pytest.mark.slow
            yield pytest.param(family, trainer, id=f"{family.name}-{trainer}", marks=marks)


@pytest.mark.parametrize(("family", "trainer"), list(cases()))
def test_trait(family, trainer):
    if family.model_type not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family.model_type}")
    traits = dict(family.traits)
    if TRAINERS[trainer].samples:
        traits.pop("output_router_logits", None)  # `generate` fails with it; GRPO asks for them by itself
    case = Case(
        trainer, family.model_type, traits, attention=family.attention, lora=family.lora, accumulation=1
    )
    if TRAINERS[trainer].samples:
        case = case.but(batch=8)
    if family.trait == PROMPT_TUNING:
        case = case.but(
            arguments={"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)}
        )
    if family.trait == IMAGES:
        try:
            case = with_images(case)
        except ImportError:
            pytest.skip("this transformers needs torchvision for it")
    same_run_or_refusal(case, family.tier_with(trainer), family.refusals.get(trainer), {})
