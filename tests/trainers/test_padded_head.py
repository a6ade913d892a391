"""A head with more rows than the vocabulary, whose extra logits the model drops."""

import pytest
import transformers

from parity.checks import TRAINERS, same_run
from regraft.trials import Case

pytestmark = pytest.mark.skipif(
    "inkling_text" not in transformers.CONFIG_MAPPING, reason="this transformers has no such model"
)
SIZES = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 8}


def padded(trainer, extra_rows, **changes):
    traits = SIZES | {"vocab_size": 128 + extra_rows, "unpadded_vocab_size": 128}
    traits |= {"logits_mup_width_multiplier": 2.0, "mlp_layer_types": ["dense"] * 2}
    return Case(trainer, "inkling_text", traits, steps=1, **changes)


@pytest.mark.parametrize(
    ("trainer", "extra_rows", "lora"),
    [
        ("dpo", 1, False),
        ("grpo", 64, True),
        *(pytest.param(name, 32, False, marks=pytest.mark.slow) for name in ("rloo", "kto", "sft")),
    ],
)
def test_only_the_vocabularys_rows_are_scored(trainer, extra_rows, lora):
    if trainer not in TRAINERS:
        pytest.skip("this trainer is stock on this release")
    same_run(padded(trainer, extra_rows, lora=lora))


def test_a_size_that_only_trls_head_heeds_leaves_the_head_to_trl():
    case = Case("dpo", traits={"unpadded_vocab_size": 128, "vocab_size": 144}, steps=1)
    same_run(case, {"<1.21.0": "packed", ">=1.21.0": "stock"})
