"""Spares transformers' training loop its walks through all of a model's modules."""
