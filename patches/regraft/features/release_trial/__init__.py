"""Tries regraft against TRL source that no validated release has, and keeps what gives the same run."""
