"""`scheduler="halving"`. Start at `promotion.py`, which has the rules."""
