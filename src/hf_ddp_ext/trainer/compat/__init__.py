"""Every use of private parts of transformers, accelerate, DDP and DeepSpeed.

`tests/trainer/test_contract.py` checks them, and `tests/labs/test_sharded.py` those in `sharding.py`.
"""
