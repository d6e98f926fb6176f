"""What runs in an agent's child, around the script. Start at `entry.py` and `script_run.py`."""
