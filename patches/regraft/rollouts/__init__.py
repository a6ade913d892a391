"""Faster sampling that draws the same tokens."""
