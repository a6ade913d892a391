"""What a run tells its user: a line at the start, metrics at each logging step, a line at the end."""
