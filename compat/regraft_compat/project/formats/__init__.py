"""Readers of the files in which projects declare requirements."""
