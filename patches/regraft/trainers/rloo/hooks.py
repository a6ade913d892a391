"""RLOO's hooks are those in `online`. Its rules hand them this spec."""

from regraft.trainers.rloo import SPEC as SPEC
