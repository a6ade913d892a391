"""Choose each model's plan by trying it against the model's own forward pass. `planner` is the way in."""
