"""A faster forward pass under transformers' `generate`. `generate.generate` is the way in."""
