"""Follow transformers' training loop, so that passes can be joined and may use spare memory."""
