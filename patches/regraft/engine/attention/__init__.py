"""Attention over a packed layout, in the form that suits the device and the model's attention backend."""
