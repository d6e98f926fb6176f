"""What to try next, and the verdict. It knows neither torch nor processes.

`tuner.py`, `ladder.py`, `knobs.py` and `verdict.py` are rules on plain numbers, in which a lower score is better. The
other modules keep those numbers in an Optuna study.
"""
