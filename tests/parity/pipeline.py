"""Data and models for the trainers' cases that random prompts and one policy do not cover."""

from regraft.trials import Case
from regraft.trials.data import make_rows, make_tokenizer
from regraft.trials.models import load_model

SYSTEM = {"role": "system", "content": " ".join(f"t{number}" for number in range(20, 36))}


def under_one_system_prompt(count=16):
    rows = make_rows(Case("sft", chat=True, prompt=(2, 8)), count, seed=0)
    return [row | {"prompt": [SYSTEM, *row["prompt"]]} for row in rows]


def with_reward_model(case, model=None):
    """Beside a function, through which the trial sees the completions."""
    model = model or load_model(Case("reward", seed=3))
    return case.but(
        rewards=[lambda completions, **_: [len(str(text)) % 3 for text in completions], model],
        arguments={"reward_processing_classes": [None, make_tokenizer(case.vocabulary)], **case.arguments},
    )
