"""Convolution, state-space and linear-attention layers in a packed pass."""
