"""Turn adapters off for a reference pass without walking through the model."""
