"""`hf-ddp sweep`: a search in which each trial runs a script as a job of its own. Start at `search.py`."""
