"""A search over any function, on groups of ranks. It knows Optuna, and nothing of transformers."""
