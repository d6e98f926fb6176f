"""What Trainer's entry points do for a trainer that holds the callback. Each gets the trainer and the stock method."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hf_ddp_ext.bridge import loaders
from hf_ddp_ext.bridge import trainer as inside
from hf_ddp_ext.bridge.hooks import Hooks
from hf_ddp_ext.lockstep import session
from hf_ddp_ext.lockstep.evaluation import Evaluation, share_metrics
from hf_ddp_ext.lockstep.training import Training
from hf_ddp_ext.watch import job as jobs
from hf_ddp_ext.watch.job import Job

Method = Callable[..., Any]


def job_for(args: Any) -> Job:
    job = jobs.current()
    limit = getattr(args, "ddp_hang_timeout", None)
    job.configure(args.output_dir, args.ddp_timeout if limit is None else limit)
    return job


@contextmanager
def call(trainer: Any, name: str) -> Iterator[Job]:
    job = job_for(trainer.args)
    with job.call(name):
        yield job


def train(
    trainer: Any,
    stock: Method,
    resume_from_checkpoint: Any = None,
    trial: Any = None,
    ignore_keys_for_eval: list[str] | None = None,
    **options: Any,
) -> Any:
    with call(trainer, "train()") as job:
        training = Training(trainer, job, trial, ignore_keys_for_eval)
        return training.run(
            lambda resume: stock(resume, trial, ignore_keys_for_eval, **options), resume_from_checkpoint
        )


def training_step(trainer: Any, stock: Method, *args: Any, **kwargs: Any) -> Any:
    step = session.of(trainer).step
    return step(stock, *args, **kwargs) if step else stock(*args, **kwargs)


def _with_shared_metrics(name: str) -> Method:
    def entry(trainer: Any, stock: Method, *args: Any, **kwargs: Any) -> Any:
        with call(trainer, name) as job, Hooks() as hooks:
            unshared: list[Any] = []

            def share_first(original: Method, *given: Any, **named: Any) -> Any:
                """Trainer adds its timings to the loop's metrics, and then hands them to `log` or `on_predict`."""
                if unshared and any(value is unshared[-1] for value in (*given, *named.values())):
                    share_metrics(job.group, unshared.pop())
                return original(*given, **named)

            loaders.remember_datasets(trainer.accelerator, hooks)
            hooks.after(trainer, "evaluation_loop", lambda output: unshared.append(output.metrics))
            hooks.around(trainer, "log", share_first)
            hooks.around(trainer.callback_handler, "on_predict", share_first)
            return stock(*args, **kwargs)

    return entry


evaluate = _with_shared_metrics("evaluate()")
predict = _with_shared_metrics("predict()")


def evaluation_loop(
    trainer: Any,
    stock: Method,
    dataloader: Any,
    description: str,
    prediction_loss_only: bool | None = None,
    ignore_keys: list[str] | None = None,
    metric_key_prefix: str = "eval",
) -> Any:
    def loop(loader: Any) -> Any:
        return stock(loader, description, prediction_loss_only, ignore_keys, metric_key_prefix)

    with call(trainer, "evaluation_loop()") as job:
        session.of(trainer).evaluations += 1
        if inside.why_not_plain(trainer):
            output = loop(dataloader)
        else:
            output = Evaluation(trainer, job, dataloader, description == "Prediction").run(loop, metric_key_prefix)
        share_metrics(job.group, output.metrics)
        return output
