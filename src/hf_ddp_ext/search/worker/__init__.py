"""A trial, as the ranks that run it see it."""
