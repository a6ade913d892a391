"""Pictures and token types in a packed pass."""
