"""What runs on rank 0: it owns the study, and answers the groups. Start at `dispatch.py`."""
