"""The reward trainer: a packed pass, with one prompt for the chosen and the rejected text."""

from regraft.rewriting import Patch, Rule

SCORING = Patch(
    name="reward",
    why="Drops padding, and computes a pair's prompt once.",
    trainers=("reward",),
    rules=(
        Rule(
            name="reward-model",
            target="trl.trainer.reward_trainer.RewardTrainer.compute_loss",
            version_range=">=1.0.0",
            anchor="model(**inputs)",
            replacement="_regraft.reward.rewards(self, model, **inputs)",
            why="Score packed rows with the model's own head.",
        ),
    ),
)

PATCHES = (SCORING,)
