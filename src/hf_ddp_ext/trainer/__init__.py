"""Everything that knows transformers and accelerate. `patches.py` lists what is replaced on a Trainer, and why."""
