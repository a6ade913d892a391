import pytest
import torch
from packaging.version import Version

from features.guards.conversations import CALL, RELEASE, THOUGHT, converse, needs_tools, returning
from features.guards.images import seeing
from parity.vision import TEMPLATE
from regraft.features.guards import rollouts
from regraft.trials import Case, build, measure, train

needs_rollouts = pytest.mark.skipif(Version("0.26") > RELEASE, reason="no colocated rollout_func here")
GOOD = {
    "prompt_ids": [9, 8],
    "completion_ids": [7, 6, 1],
    "logprobs": [-1.0, 0.0, -2.0],
    "env_mask": [1, 0, 1],
}


def train_on(folder, **last_row):
    def rollout(prompts, trainer):
        return {name: [row] * (len(prompts) - 1) + last_row.get(name, [row]) for name, row in GOOD.items()}

    run = build(Case("grpo", steps=1, layers=1, arguments={"rollout_func": rollout}), folder, patched=True)
    if Version("0.28") > RELEASE:  # it is called only with vLLM, but needs no engine if nothing is synced
        vars(run.trainer).update(use_vllm=True, vllm_mode="colocate", _last_loaded_step=0)
    elif Version("0.29.1") > RELEASE:
        pytest.skip("rollout_func needs a real vLLM here")
    return measure(run)


@needs_rollouts
def test_an_aligned_rollout_trains(tmp_path):
    assert train_on(tmp_path, completion_ids=[[20, 21, 1]], env_mask=[[True, True, False]]).update.any()


@needs_rollouts
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"logprobs": [[-1.0]]}, "row 7 1 values of logprobs for 3 completion_ids"),
        ({"env_mask": [[1, 1]]}, "row 7 2 values of env_mask for 3 completion_ids"),
        ({"env_mask": [[1, 2, 1]]}, "row 7 2 in its env_mask"),
        ({"logprobs": [[0.3, 0.2, 0.1]]}, "0.3 among its logprobs"),
        ({"logprobs": []}, "7 rows of logprobs for 8 prompts"),
        ({"completion_ids": [[]], "logprobs": [[]], "env_mask": [[]]}, "row 7 empty completion_ids"),
    ],
)
def test_a_misaligned_rollout_is_refused(tmp_path, fault, message):
    if "env_mask" in message and Version("0.28") > RELEASE:
        pytest.skip("this release reads no env_mask")
    with pytest.raises(ValueError, match=f"rollout_func gave .*{message}"):
        train_on(tmp_path, **fault)


@needs_tools
def test_the_next_turn_extends_the_sampled_tokens_or_is_refused(tmp_path):
    unlike_the_template = THOUGHT + CALL.replace('": ', '":')
    if Version("0.29.1") <= RELEASE:
        first, second = converse(tmp_path, call=unlike_the_template, tools=[returning("ok")])
        assert second.startswith(first + unlike_the_template)
    else:
        with pytest.raises(
            ValueError, match="next turn of row 0 does not extend the tokens that were sampled"
        ):
            converse(tmp_path, call=unlike_the_template, tools=[returning("ok")])


@pytest.mark.skipif(Version("0.24") > RELEASE, reason="before TRL 0.24.0 only the processor builds prompts")
def test_a_template_that_drops_images_is_refused():
    case = seeing(steps=1)
    if Version("0.29.1") <= RELEASE:

        def rollout(prompts, trainer):
            return {name: [row] * len(prompts) for name, row in GOOD.items()}

        case = case.but(arguments={**case.arguments, "rollout_func": rollout})
    else:
        case = seeing(steps=1, template=TEMPLATE.replace("'<image>'", "''"))
    with pytest.raises(ValueError, match=r"0 image placeholder tokens for 1 images|tokens: 0, features"):
        train(case, patched=True)


@pytest.mark.parametrize(
    ("placeholders", "message"),
    [([4, 0, 7], None), ([4, 0, 6], "Row 2 has 6 .* for 2 images, which need 7"), ([4, 1, 7], "Row 1 has 1")],
)
def test_placeholders_are_counted_against_each_images_grid(placeholders, message):
    grids = torch.tensor([[1, 4, 4], [1, 2, 2], [1, 4, 6]])
    if message is None:
        assert rollouts.check_placeholders(placeholders, [1, 0, 2], grids, merged=4) is None
        return
    with pytest.raises(ValueError, match=message):
        rollouts.check_placeholders(placeholders, [1, 0, 2], grids, merged=4)
