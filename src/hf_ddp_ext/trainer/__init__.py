"""Training and evaluation on several ranks. It knows transformers and accelerate, and nothing of searches."""
