"""Where a Trainer meets a search. Start at `trial_callback.py`."""
