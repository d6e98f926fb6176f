"""`hf-ddp tune`: a sweep whose trials are chosen for the user. `ladder.py` has the rules."""
