"""Agreed steps, exact evaluation, and recovery from running out of memory."""
