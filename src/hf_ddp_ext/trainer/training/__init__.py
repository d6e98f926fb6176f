"""One call of `train()`: its loop, its steps, and the decisions between them."""
