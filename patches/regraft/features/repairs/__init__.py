"""Let old TRL releases run beside transformers 5, and repair their bugs that spoil a run."""
