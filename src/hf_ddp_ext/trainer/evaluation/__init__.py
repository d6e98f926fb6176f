"""Evaluation and prediction in which each row counts once."""
