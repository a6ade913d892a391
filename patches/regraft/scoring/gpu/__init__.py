"""Kernels for a GPU. Each is tried against a slower way on first use, and steps aside if they differ."""
