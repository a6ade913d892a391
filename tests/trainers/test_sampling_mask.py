"""GRPO with the candidate sets that vLLM reports under top_p, top_k or min_p."""

import inspect
import random

import pytest
import trl

from regraft.trials import Case, build, differences, measure, train

_SCORING = getattr(trl.GRPOTrainer, "_get_per_token_logps_and_entropies", lambda: None)
pytestmark = pytest.mark.skipif(
    "sampling_mask" not in inspect.signature(_SCORING).parameters, reason="this release has no sampling mask"
)

GRPO = Case("grpo", reward_levels=1000).with_options(loss_type="dr_grpo", temperature=0.8)
SMALL = GRPO.but(batch=2, accumulation=4, prompt=(20, 30), completion=(1, 4))
OFF_POLICY = {"num_iterations": 2, "beta": 0.1}
CASES = {  # each with the optimization that must go on working
    "full": (GRPO.but(lora=False).with_options(**OFF_POLICY), "packed"),
    "entropy bonus": (GRPO.with_options(entropy_coef=0.1), "packed"),
    "shared passes": (SMALL.with_options(**OFF_POLICY), "passes shared by micro-batches"),
    "idle rows": (SMALL.but(reward_levels=2, generations=2), "rows without a backward pass"),
    "padded rows": (GRPO.but(model_type="bloom", traits={"hidden_dropout": 0.2}), "rows"),
}


def with_candidates(case, folder, patched):
    run = build(case, folder, patched=patched)
    generate, numbers = run.trainer._generate_single_turn, random.Random(0)

    def candidates(token):
        return list({token, *numbers.sample(range(case.vocabulary), numbers.randrange(8))})

    def as_vllm_does(*args, **kwargs):
        completions, log_probs, _ = generate(*args, **kwargs)
        return completions, log_probs, [list(map(candidates, tokens)) for tokens in completions]

    run.trainer._generate_single_turn = as_vllm_does
    return measure(run)


@pytest.mark.parametrize("name", CASES)
def test_the_run_is_stocks(name, tmp_path):
    case, optimization = CASES[name]
    stock, patched = (with_candidates(case, tmp_path, side) for side in (False, True))
    assert differences(stock, patched) == []
    counts = patched.report["grpo"].counts
    assert counts[optimization] and "stock" not in counts
    if name == "shared passes":
        assert patched.report["grpo-regroup"].counts["regrouped"]
        assert counts["packed"] == 8 + 2 * 2  # the old policy and the reference score a group at a time
        assert differences(stock, train(case, patched=False)), "the mask must matter"


def test_on_a_gpus_branches(tmp_path, as_gpu):
    stock, patched = (with_candidates(SMALL, tmp_path, side) for side in (False, True))
    assert differences(stock, patched) == []
    assert patched.report["grpo"].counts["passes shared by micro-batches"]
    assert "the log-prob kernel passed its self-check" in patched.report["gpu"].notes
