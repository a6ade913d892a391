"""A mutation test of the matrix and the release trial: edit the installed TRL, and let training judge."""
