"""A mutation test of the matrix: edit the installed TRL, ask `check`, and let real training judge it."""
