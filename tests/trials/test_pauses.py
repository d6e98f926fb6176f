"""What a pause, a pruning or a failure must not change or leave behind. `pauses.py` is the long version."""

import gc
import os
import signal
import sys
import time
from pathlib import Path

import optuna
import psutil
import pytest
import torch

import hf_ddp_ext
import pauses
import toys
from harness import wait_for
from hf_ddp_ext.trainer.compat import loaders
from hf_ddp_ext.trainer.strategies import ddp
from toys import On, Regressor, at_step, trainer, weights

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals, and forks loader workers")


@pytest.mark.sampled
@pytest.mark.parametrize("seed", [0, 1, 2, 6, 7])
@pytest.mark.long_cases("6|7")
def test_a_scheduled_trial_equals_its_training_by_itself(tmp_path, seed):
    pauses.check(seed, tmp_path)


def test_ranks_with_different_callbacks_reach_the_same_rungs(ranks):
    class Listening(toys.TrainerCallback):
        def on_evaluate(self, *args, **kwargs):
            toys.fire()

    def body(rank):
        searched = toys.searcher(callbacks=[Listening()] * (rank == 1), max_steps=16, eval_steps=7)
        return searched.hyperparameter_search(toys.rate_space, n_trials=2, scheduler="halving").objective

    assert ranks.agreed(body, 3) and toys.fired_at(ranks.folder)


def test_ignore_data_skip_is_for_the_users_own_resume_only(ranks):
    def body(rank, storage, stops=False):
        def interrupt():
            toys.fire()
            os.kill(os.getpid(), signal.SIGTERM)

        def train(resume=None, callbacks=(), **changes):
            settings = {"ignore_data_skip": True, "output_dir": storage} | changes
            trained = trainer(Regressor(), callbacks=callbacks, **settings)
            trained.train(resume)
            return sum(weights(trained.model))

        def objective(trial):
            return train(f"{storage}-base/checkpoint-2", [at_step(4, interrupt)] * stops)

        whole = train(output_dir=f"{storage}-base", save_strategy="steps", save_steps=2)
        anew = train(f"{storage}-base/checkpoint-2")
        study = hf_ddp_ext.optimize(objective, max_trials=1, storage=f"{storage}.log", load_if_exists=True)
        return whole, anew, study.best_value

    assert ranks.launch(lambda rank: body(rank, "broken", stops=True), 1).codes == [143]
    whole, anew, retried = ranks.agreed(lambda rank: body(rank, "broken"), 1)
    assert toys.fired_at(ranks.folder)
    assert retried == anew != whole


def test_a_resume_with_a_larger_batch_may_take_more_steps_than_trainer_plans(ranks):
    def body(rank):
        settings = {"max_steps": -1, "num_train_epochs": 1}
        trainer(save_strategy="steps", save_steps=2, per_device_train_batch_size=2, **settings).train()
        return trainer(per_device_train_batch_size=4, **settings).train("out/checkpoint-2").global_step

    assert ranks.agreed(body, 1) == 2 + (40 - 4) // 4


def test_busy_workers_end_with_a_trial_that_is_pruned_or_fails(ranks):
    class Endless(list):
        """Its later rows never come, so the workers are busy when the trial ends."""

        def __getitem__(self, index):
            self.asked = getattr(self, "asked", 0) + 1
            if self.asked > 16:
                toys.fire()
                time.sleep(600)
            return super().__getitem__(index)

    def body(rank):
        gc.disable()
        torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 600  # how long torch waits for a worker to end
        loaders.WORKERS_PATIENCE_S = 0.1
        left = []

        def end(error):
            wait_for(Path("fired").exists)
            Path("fired").unlink()
            raise error

        def build(error, where, persistent):
            settings = {"dataloader_num_workers": 1, "dataloader_persistent_workers": persistent}
            settings |= toys.EVALUATING | {"dataloader_prefetch_factor": 4}
            if where == "training":
                return trainer(callbacks=[at_step(3, lambda: end(error))], train=Endless(toys.points(40)), **settings)
            failing = On(prediction_step=lambda *_: end(error))
            return trainer(callbacks=[failing], evaluation=Endless(toys.points(40)), **settings)

        for where in ("training", "evaluation"):
            for persistent in (False, True):
                if not persistent:  # outside a trial, Trainer keeps persistent evaluation workers
                    with pytest.raises(KeyError):
                        build(KeyError(), where, persistent).train()
                    left += psutil.Process().children()
                pruned = build(optuna.TrialPruned(), where, persistent)
                hf_ddp_ext.optimize(lambda trial, pruned=pruned: pruned.train(), 1)
                left += psutil.Process().children()
        return len(left)

    assert ranks.agreed(body, 1) == 0


def test_weights_that_differ_between_ranks_are_named_once(ranks):
    def body(rank):
        def train(name, ignored=(), **changes):
            def edit():
                toys.fire()
                model.get_parameter(name).data += rank == 2

            model = Regressor()
            model.unused = torch.nn.Parameter(torch.full((3,), torch.nan, dtype=torch.bfloat16), requires_grad=False)
            model._ddp_params_and_buffers_to_ignore = ignored
            trainer(model, callbacks=[at_step(6, edit)], output_dir=name, **toys.SGD | changes).train()

        train("first.bias", ignored=["first.bias"])
        train("last.weight", **toys.KEEPING_BEST)
        train("last.weight")
        train("last.bias", **toys.KEEPING_BEST)

    ranks.run(body, 3)
    assert toys.fired_at(ranks.folder) and ranks.output.count("different weights") == 2
    assert all(f"{name}, between rank 0 and rank 2" in ranks.output for name in ("last.weight", "last.bias"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_checksum_follows_the_bytes_and_their_order(device, dtype):
    def checksum(tensor):
        return ddp._checksum(torch.nn.Parameter(tensor))

    values = torch.randn(20_001, generator=torch.Generator().manual_seed(0)).to(device, dtype)[1:]
    values[7] = torch.nan
    assert checksum(values) == checksum(values.clone()) == checksum(values.cpu())
    assert checksum(values.view(100, -1).T) == checksum(values.view(100, -1).T.contiguous())
    assert checksum(values[3]) == checksum(values[3:4]) != checksum(values[4])
    for places in ([0, 1], [0, 4], [0, 4096], [19_998, 19_999]):
        swapped = values.clone()
        swapped[places] = values[places[::-1]]
        assert checksum(swapped) != checksum(values)
