"""Settings that reach upstream's dataclasses from outside Python: recipes, and the flags of commands."""
