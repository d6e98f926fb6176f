"""What Trainer's entry points do for a trainer that holds the callback. Each gets the trainer and the stock method."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from hf_ddp_ext import masking
from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer import strategies
from hf_ddp_ext.trainer.compat import contract, loaders
from hf_ddp_ext.trainer.compat.contract import Feature
from hf_ddp_ext.trainer.evaluation.eval_loop import Evaluation
from hf_ddp_ext.trainer.evaluation.metrics import Metrics, SharedMetrics, noting_batch_losses, share_metrics
from hf_ddp_ext.trainer.session import Resume, TrainerSession
from hf_ddp_ext.trainer.training.call import TrainCall

T = TypeVar("T")


def job_for(args: TrainingArguments, output_dir: str | None = None) -> Job:
    job = jobs.current()
    limit = getattr(args, "ddp_hang_timeout", None)
    job.configure(output_dir or args.output_dir, args.ddp_timeout if limit is None else limit)
    # A group that exists keeps its own timeout unless the user asks for more. Our report should come before torch's.
    asked = args.ddp_timeout if args.ddp_timeout != TrainingArguments.ddp_timeout else 0
    job.group.allow(max(asked, limit + 30 if limit else 0))
    return job


@contextmanager
def call(trainer: Trainer, name: str) -> Iterator[Job]:
    """Surround a call that all ranks must make."""
    trial = TrainerSession.of(trainer).trial
    job = job_for(trainer.args, trial.root if trial else None)
    masking.remember(vars(trainer.args))
    if job.rank == 0:
        contract.note_new_versions()
    with job.call(name):
        if trial:
            contract.require(Feature.TRIALS)
        builds_a_model = trainer.model_init is not None and name in ("train()", "hyperparameter_search()")
        strategies.choose(trainer, job.group).check_usable(builds_a_model)
        with trial.in_call() if trial else nullcontext():
            yield job


def train(
    trainer: Trainer,
    stock: Callable[..., TrainOutput],
    resume_from_checkpoint: Resume = None,
    trial: object = None,
    ignore_keys_for_eval: list[str] | None = None,
    *rest: object,
    **options: object,
) -> TrainOutput:
    def run(checkpoint: str | None) -> TrainOutput:
        return stock(checkpoint, trial, ignore_keys_for_eval, *rest, **options)

    hooks = TrainerSession.of(trainer).trial
    with call(trainer, "train()") as job:
        contract.require_for_training(trainer.args)
        training = TrainCall(strategies.choose(trainer, job.group), job, trial, ignore_keys_for_eval)
        with hooks.in_training(resume_from_checkpoint) if hooks else nullcontext(resume_from_checkpoint) as resume:
            return training.run(run, resume)


def training_step(trainer: Trainer, stock: Callable[..., torch.Tensor], *args: object, **kw: object) -> torch.Tensor:
    surround = TrainerSession.of(trainer).stock_step
    return surround(stock, *args, **kw) if surround else stock(*args, **kw)


def evaluate(trainer: Trainer, stock: Callable[..., Metrics], *args: object, **kwargs: object) -> Metrics:
    trial = TrainerSession.of(trainer).trial
    data = args[0] if args else kwargs.get("eval_dataset")
    with _sharing_metrics(trainer, "evaluate()"):
        if trial:
            trial.before_evaluation(data)
        metrics = stock(*args, **kwargs)
        if trial and isinstance(metrics, dict):
            trial.after_evaluation(data, metrics)
        return metrics


def predict(trainer: Trainer, stock: Callable[..., T], *args: object, **kwargs: object) -> T:
    trial = TrainerSession.of(trainer).trial
    with _sharing_metrics(trainer, "predict()"):
        output = stock(*args, **kwargs)
        if trial:
            trial.after_evaluation(args[0] if args else kwargs.get("test_dataset"), getattr(output, "metrics", None))
        return output


@contextmanager
def _sharing_metrics(trainer: Trainer, name: str) -> Iterator[None]:
    with call(trainer, name) as job, Patcher() as patcher:
        if strategies.choose(trainer, job.group).manages_batches:
            patcher.apply(trainer, "accelerator.prepare_data_loader", loaders.prepare)
        shared = SharedMetrics(trainer, job.group)
        patcher.apply(trainer, "evaluation_loop", shared.evaluation_loop)
        patcher.apply(trainer, "log", shared.publish)
        patcher.apply(trainer, "callback_handler.on_predict", shared.publish)
        yield


def evaluation_loop(
    trainer: Trainer,
    stock: Callable[..., EvalLoopOutput],
    dataloader: loaders.Loader,
    description: str,
    prediction_loss_only: bool | None = None,
    ignore_keys: list[str] | None = None,
    metric_key_prefix: str = "eval",
    *rest: object,
    **options: object,
) -> EvalLoopOutput:
    def loop(loader: loaders.Loader) -> EvalLoopOutput:
        return stock(loader, description, prediction_loss_only, ignore_keys, metric_key_prefix, *rest, **options)

    with call(trainer, "evaluation_loop()") as job:
        contract.require(Feature.EVALUATION)
        TrainerSession.of(trainer).evaluations += 1
        strategy = strategies.choose(trainer, job.group)
        if strategy.manages_batches:
            output = Evaluation(strategy, job, dataloader, description == "Prediction").run(loop, metric_key_prefix)
        else:
            with noting_batch_losses(trainer, job.group, metric_key_prefix):
                output = loop(dataloader)
        share_metrics(job.group, output.metrics)
        return output


def save_model(trainer: Trainer, stock: Callable[..., None], *args: object, **kwargs: object) -> None:
    """One rank may save a whole model by itself, as in stock."""
    strategy = strategies.choose(trainer, jobs.current().group)
    if strategy.saving_is_collective and not kwargs.get("_internal_call"):
        with call(trainer, "save_model()"), strategy.saving_whole():
            stock(*args, **kwargs)
    else:
        if trial := strategy.session.trial:
            trial.before_saving()
        stock(*args, **kwargs)
