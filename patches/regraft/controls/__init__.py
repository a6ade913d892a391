"""The GRPO controls as a user sets them. `features.controls` makes the trainer act on them."""
