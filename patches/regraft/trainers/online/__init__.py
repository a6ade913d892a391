"""What the trainers that sample groups of completions have in common."""
