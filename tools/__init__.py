"""What the nox sessions run: locks, environments, training across releases, and the tables in docs/."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
