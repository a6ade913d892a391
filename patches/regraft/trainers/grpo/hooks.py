"""GRPO's hooks are those in `online`. Its rules hand them this spec."""

from regraft.trainers.grpo import SPEC as SPEC
