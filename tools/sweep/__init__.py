"""Train every model family of the installed transformers, and every PEFT method, stock against patched."""
