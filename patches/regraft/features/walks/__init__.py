"""Spare the training loop its walks through the model in each micro-batch."""
