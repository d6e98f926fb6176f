"""`hf-ddp sweep`: a search in which each trial runs a script."""
