"""One call of Trainer.train()."""

import gc
from collections.abc import Callable
from pathlib import Path

import torch
from accelerate.utils.memory import clear_device_cache
from transformers.trainer_utils import TrainOutput

from hf_ddp_ext.log import logger
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer.checkpoint import checkpoints, weights
from hf_ddp_ext.trainer.compat import contract
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.strategies import Strategy
from hf_ddp_ext.trainer.training import out_of_memory
from hf_ddp_ext.trainer.training.loop import TrainingLoop

_RESTART_PATIENCE_S = 10.0


class _NoRestart(Exception):
    """Carries an error past stock's search for a batch size, which would start again on some ranks only."""


class TrainCall:
    """Runs Trainer's training loop: once, or with auto_find_batch_size again and again on all ranks together."""

    def __init__(self, strategy: Strategy, job: Job, trial: object, ignore_keys: list[str] | None) -> None:
        self.strategy = strategy
        self.job = job
        self.trial = trial
        self.ignore_keys = ignore_keys
        self.checkpoint: str | None = None

    def run(self, train: Callable[[str | None], TrainOutput], resume: str | Path | bool | None) -> TrainOutput:
        trainer = self.strategy.trainer
        position = self.job.position
        if resume:
            self.checkpoint = self._choose_checkpoint() if resume is True else str(resume)
            internals.allow_resuming_on_cpu()
        position.step = None
        position.mark("building the model")
        with Patcher() as patcher:
            patcher.expect(trainer, "_inner_training_loop", self.loop)
            if not self.strategy.is_sharded:
                patcher.apply(trainer, "_load_from_checkpoint", self.load_weights)
            patcher.callback(setattr, trainer, "is_in_train", False)
            try:
                output = train(self.checkpoint)
                contract.require_called(contract.Feature.TRAINING, patcher.awaited)
                return output
            except _NoRestart as carrier:
                error = carrier.args[0]
        raise error

    def _choose_checkpoint(self) -> str | None:
        args = self.strategy.trainer.args
        in_trial = self.strategy.session.trial is not None
        return checkpoints.choose(self.job.group, args.output_dir, args.load_best_model_at_end, in_trial)

    def load_weights(self, original: Callable[..., None], checkpoint: str, *args: object, **kwargs: object) -> None:
        weights.load(self.strategy.trainer, checkpoint, lambda: original(checkpoint, *args, **kwargs))

    def loop(self, original: Callable[..., TrainOutput], *args: object, **kwargs: object) -> TrainOutput:
        trainer = self.strategy.trainer
        job = self.job
        may_restart = trainer.args.auto_find_batch_size and self.strategy.manages_batches
        try:
            with Patcher() as patcher:
                loop = TrainingLoop(self.strategy, job, patcher, self.checkpoint, self.trial, self.ignore_keys)
                output = original(*args, **kwargs)
                loop.check_hooks()
                return output
        except Exception as error:
            self.strategy.after_failure()
            if not may_restart:
                raise
            if self.strategy.is_sharded:  # it cannot outlive its group, so stock's restart needs all ranks to be here
                if out_of_memory.may_restart(error) and job.group.all_arrive("a restart", _RESTART_PATIENCE_S):
                    raise
                raise _NoRestart(error) from None
            report = job.fail(error, "restart") if out_of_memory.may_restart(error) else job.cause_of(error)
            if report is None or report.verdict != "restart":
                raise _NoRestart(report.as_exception() if report and report.rank != job.rank else error) from None
        gc.collect()
        clear_device_cache()  # NCCL needs memory outside torch's cache to connect again
        job.group.recover()
        job.group.connect("the restart with a smaller batch")
        if job.group.size > 1 and trainer.optimizer is not None:
            trainer.optimizer.state.clear()  # some ranks may have stepped; DDP makes only the weights equal again
        if job.group.rank == 0:
            logger.warning(f"{report.cause}\nAs in stock Trainer, training starts again with a smaller batch size.")
        raise torch.OutOfMemoryError("CUDA out of memory.")  # the words by which stock knows it
