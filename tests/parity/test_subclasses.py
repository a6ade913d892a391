"""Code built on the trainers may use what TRL's own loss ignores. It must still get stock's run."""

import pytest
import torch

from parity.checks import TRL, tier, tier_on
from regraft.trials import Case, build, differences, measure


def same_run_with(mixin, case, folder, expected="packed"):
    runs = []
    for patched in (False, True):
        run = build(case, folder, patched=patched)
        run.trainer.__class__ = type("Mine", (mixin, type(run.trainer)), {})
        runs.append(measure(run))
    assert differences(*runs) == []
    assert tier(run) == tier_on(TRL, expected)
    return run.report[case.trainer].counts


@pytest.mark.skipif(TRL.release < (0, 20), reason="GRPO has no entropy yet")
def test_an_entropy_bonus_keeps_its_gradient(tmp_path):
    class Exploring:
        def _compute_loss(self, model, inputs):
            ids, mask = (
                torch.cat([inputs[f"prompt_{kind}"], inputs[f"completion_{kind}"]], 1)
                for kind in ("ids", "mask")
            )
            log_probs, entropy, *_ = self._get_per_token_logps_and_entropies(
                model, ids, mask, inputs["completion_ids"].shape[1], compute_entropy=True
            )
            return -((log_probs * inputs["advantages"][:, None] + entropy) * inputs["completion_mask"]).mean()

    same_run_with(Exploring, Case("grpo", steps=1), tmp_path, {"<1.15": "rows", ">=1.15": "packed"})


@pytest.mark.parametrize(
    ("change", "reward_levels"),
    [(lambda advantages: advantages - advantages.mean(), 4), (lambda advantages: advantages - 0.5, 1)],
    ids=["centred in each micro-batch", "shifted from zero"],
)
def test_advantages_changed_as_a_micro_batch_is_served(change, reward_levels, tmp_path):
    class Reshaping:
        def _prepare_inputs(self, batch):
            inputs = super()._prepare_inputs(batch)
            return inputs | {"advantages": change(inputs["advantages"])}

    case = Case("grpo", batch=2, accumulation=4, steps=1, prompt=(20, 30), reward_levels=reward_levels)
    same_run_with(Reshaping, case.with_options(loss_type="dr_grpo"), tmp_path)


@pytest.mark.skipif(TRL.release >= (0, 29), reason="`concatenated_forward` is gone")
def test_a_dpo_loss_on_the_mean_logit(tmp_path):
    class Regularised:
        def concatenated_forward(self, *arguments, **options):
            output = super().concatenated_forward(*arguments, **options)
            gap = output["mean_chosen_logits"] - output["mean_rejected_logits"]
            return output | {"chosen_logps": output["chosen_logps"] + 20 * gap}

    assert same_run_with(Regularised, Case("dpo", steps=1), tmp_path)["full logits"]


@pytest.mark.skipif(TRL.release >= (1, 6), reason="`forward` is gone")
@pytest.mark.parametrize("labels", ["completion_labels", "completion_input_ids"])
def test_a_kto_loss_on_labels_of_its_own(labels, tmp_path):
    class Supervised:
        def forward(self, model, batch):
            chosen, rejected, chosen_logits, *rest = super().forward(model, batch)
            tokens = batch[labels].masked_fill(batch["completion_attention_mask"] == 0, -100)
            more = self.get_batch_logps(chosen_logits, tokens[torch.tensor(batch["label"])])
            return chosen + more, rejected, chosen_logits, *rest

    counts = same_run_with(Supervised, Case("kto", steps=1), tmp_path)
    assert ("full logits" in counts) == (labels == "completion_input_ids")
