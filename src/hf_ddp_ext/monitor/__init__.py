"""Knowing where every rank is, so that a hang or a death ends in one report."""
