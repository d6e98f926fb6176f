"""A few dozen of the random set-ups of `differential.py`."""

import pytest

import differential
from hf_ddp_ext.trainer.training import step


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(30))
@pytest.mark.long_cases("^[12][0-9]$")
def test_a_random_set_up_equals_stock_or_one_process(tmp_path, seed):
    differential.check(seed, tmp_path)


def test_the_comparison_notices_a_wrong_weighting(tmp_path, monkeypatch):
    run = differential.run

    def spoilt(rank, case, stock, *args, **kwargs):
        share = step._MicroStep._share.fget
        step._MicroStep._share = property(lambda self: 1.05 * share(self))
        return run(rank, case, stock, *args, **kwargs)

    monkeypatch.setattr(differential, "draw", lambda seed: plain_case())
    with pytest.raises(AssertionError, match="off by"):
        differential.check(0, tmp_path, spoilt)


def plain_case():
    settings = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 1}
    return differential.Case(2, "regressor", 8, 4, "indexed", None, settings | {"optim": "sgd", "max_steps": 4}, False)
