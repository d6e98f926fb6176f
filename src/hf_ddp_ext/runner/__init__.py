"""Running and tuning scripts that nobody has edited for it."""
