"""The commands `run`, `bench`, `plan` and `doctor`, and what they run. Training needs none of it."""
