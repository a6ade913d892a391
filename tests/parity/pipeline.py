"""Data and models for the trainers' cases that random prompts and one policy do not cover."""

from regraft.trials import Case
from regraft.trials.data import make_rows

SYSTEM = {"role": "system", "content": " ".join(f"t{number}" for number in range(20, 36))}


def under_one_system_prompt(count=16):
    rows = make_rows(Case("sft", chat=True, prompt=(2, 8)), count, seed=0)
    return [row | {"prompt": [SYSTEM, *row["prompt"]]} for row in rows]
