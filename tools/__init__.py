"""What the nox sessions run: locks, environments, training across releases, and the tables in docs/."""
