"""What Trainer's entry points do for a trainer that holds the callback. Each gets the trainer and the stock method."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from hf_ddp_ext import masking
from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer import notes, patches, strategies
from hf_ddp_ext.trainer.compat import loaders
from hf_ddp_ext.trainer.evaluation.loop import Evaluation, SharedMetrics, share_metrics
from hf_ddp_ext.trainer.training.loop import Training
from hf_ddp_ext.tuning import hub_push, trial_trainers

T = TypeVar("T")


def job_for(args: TrainingArguments) -> Job:
    job = jobs.current()
    limit = getattr(args, "ddp_hang_timeout", None)
    job.configure(trial_trainers.root_of(args), args.ddp_timeout if limit is None else limit)
    return job


@contextmanager
def call(trainer: Trainer, name: str) -> Iterator[Job]:
    """Surround a call that all ranks must make."""
    job = job_for(trainer.args)
    masking.remember(vars(trainer.args))
    with job.call(name), trial_trainers.quiet_in_a_trial(trainer):
        builds_a_model = trainer.model_init is not None and name in ("train()", "hyperparameter_search()")
        strategies.choose(trainer, job.group).check_usable(builds_a_model)
        trial_trainers.enter(trainer)
        yield job


def train(
    trainer: Trainer,
    stock: Callable[..., TrainOutput],
    resume_from_checkpoint: str | Path | bool | None = None,
    trial: object = None,
    ignore_keys_for_eval: list[str] | None = None,
    **options: object,
) -> TrainOutput:
    with call(trainer, "train()") as job, trial_trainers.training(trainer, resume_from_checkpoint) as resume:
        training = Training(strategies.choose(trainer, job.group), job, trial, ignore_keys_for_eval)
        return training.run(lambda checkpoint: stock(checkpoint, trial, ignore_keys_for_eval, **options), resume)


def training_step(trainer: Trainer, stock: Callable[..., torch.Tensor], *args: object, **kw: object) -> torch.Tensor:
    surround = notes.of(trainer).stock_step
    return surround(stock, *args, **kw) if surround else stock(*args, **kw)


def evaluate(trainer: Trainer, stock: Callable[..., T], *args: object, **kwargs: object) -> T:
    with _sharing_metrics(trainer, "evaluate()"):
        checks = trial_trainers.checks()
        if checks:
            checks.evaluates(trainer, args[0] if args else kwargs.get("eval_dataset"))
        metrics = stock(*args, **kwargs)
        if checks and isinstance(metrics, dict):
            checks.note_metrics(trainer, metrics)
        return metrics


def predict(trainer: Trainer, stock: Callable[..., T], *args: object, **kwargs: object) -> T:
    with _sharing_metrics(trainer, "predict()"):
        output = stock(*args, **kwargs)
        if checks := trial_trainers.checks():
            checks.note_metrics(trainer, getattr(output, "metrics", None))
        return output


@contextmanager
def _sharing_metrics(trainer: Trainer, name: str) -> Iterator[None]:
    with call(trainer, name) as job, Patcher() as patcher:
        strategy = strategies.choose(trainer, job.group)
        patches.apply(patches.Scope.LOADER, loaders, strategy, patcher)
        patches.apply(patches.Scope.METRICS, SharedMetrics(trainer, job.group), strategy, patcher)
        yield


def evaluation_loop(
    trainer: Trainer,
    stock: Callable[..., EvalLoopOutput],
    dataloader: loaders.Loader,
    description: str,
    prediction_loss_only: bool | None = None,
    ignore_keys: list[str] | None = None,
    metric_key_prefix: str = "eval",
) -> EvalLoopOutput:
    def loop(loader: loaders.Loader) -> EvalLoopOutput:
        return stock(loader, description, prediction_loss_only, ignore_keys, metric_key_prefix)

    with call(trainer, "evaluation_loop()") as job:
        notes.of(trainer).evaluations += 1
        strategy = strategies.choose(trainer, job.group)
        if strategy.manages_batches:
            output = Evaluation(strategy, job, dataloader, description == "Prediction").run(loop, metric_key_prefix)
        else:
            output = loop(dataloader)
        share_metrics(job.group, output.metrics)
        return output


def push(trainer: Trainer, stock: Callable[..., T], *args: object, **kwargs: object) -> T:
    masking.remember(kwargs)
    with hub_push.leaving_out_own_files():
        return stock(*args, **kwargs)


def save_model(trainer: Trainer, stock: Callable[..., None], *args: object, **kwargs: object) -> None:
    """One rank may save a whole model by itself, as in stock."""
    strategy = strategies.choose(trainer, jobs.current().group)
    if strategy.saving_is_collective and not kwargs.get("_internal_call"):
        with call(trainer, "save_model()"), strategy.saving_whole():
            stock(*args, **kwargs)
    else:
        trial_trainers.point_at_folder(trainer)
        stock(*args, **kwargs)
