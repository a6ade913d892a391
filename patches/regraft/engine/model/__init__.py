"""Inspect a model: its wrappers, its modules, its config, its adapters, the user's hooks and its ranks."""
