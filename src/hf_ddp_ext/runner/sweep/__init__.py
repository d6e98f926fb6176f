"""`sweep`, `tune` and `compare`, whose trials each run a script as a job of its own. Start at `script_command.py`."""
