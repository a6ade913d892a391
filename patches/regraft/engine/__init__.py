"""What makes a model run faster. It knows nothing of TRL."""
