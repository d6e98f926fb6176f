"""Every use of private parts of transformers, accelerate and DDP. `tests/test_contract.py` checks each one."""
