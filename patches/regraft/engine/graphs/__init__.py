"""Capture a step as a CUDA graph, check it, and replay it with one launch."""
