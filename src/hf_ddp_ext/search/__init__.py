"""Optuna searches. Rank 0 directs one study; every group of ranks asks it for trials through the store."""
