"""`optimize`: an Optuna search over any function, on all ranks of a job."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import optuna

from hf_ddp_ext.distributed import compat, start, zero
from hf_ddp_ext.log import logger
from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.patching import apply_for_good, when_imported
from hf_ddp_ext.ray import worker
from hf_ddp_ext.search.on_each_rank import Search
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.study.results import best_runs, findings, why_none_succeeded
from hf_ddp_ext.search.worker import hub_lookups
from hf_ddp_ext.trials.checks.input_check import InputCheck

if TYPE_CHECKING:
    from transformers import TrainingArguments


def optimize(
    objective: Callable[[optuna.Trial], float | Sequence[float]], n_trials: int | None = None, **options: Any
) -> optuna.Study:
    """Run `objective(trial)` again and again, on every rank of a group and with the same values.

    All ranks must call it. If a launcher started them and no process group exists yet, it starts one. Inside the
    objective, torch's default process group is the trial's group, and the value that its rank 0 returns is the score.

    Args:
        objective: It may build any number of trainers, or use plain `torch.distributed`.
        n_trials: The most trials that this call runs. None sets no limit.
        **options: `direction`, and the options of `hyperparameter_search`, such as `pruner` and `ranks_per_trial`.

    Returns:
        The study: the real one on rank 0, and a copy in memory on the others.

    Raises:
        Exception: On every rank, what the objective raised on any of them, unless `catch` covers it.
    """
    if not callable(objective):
        raise TypeError(f"optimize() takes a function of a trial first, not {objective!r}. Pass a study as study=.")
    options["n_trials"] = n_trials
    if worker.in_worker():
        worker.keep_study(options)
    with searching("optimize()") as job:
        search = Search(job, Options.parse("optimize()", job.size, options))
        study = search.run(lambda active: InputCheck(objective, active).run())
        search.raise_if_unfinished()
    runs = best_runs(study, search.summary.choices)
    if not runs and job.rank == 0:
        logger.warning(why_none_succeeded(study))
    elif job.rank == 0:
        logger.info("\n".join(findings(study)))
    if runs and worker.in_worker():
        worker.report_best(runs if len(study.directions) > 1 else runs[0])
    return study


@contextmanager
def searching(name: str) -> Iterator[jobs.Job]:
    """Collective: surround a call that runs trials in this process, and start the process group if it must."""
    start.start_group_if_launched()
    _watch_for_trainers()
    job = jobs.current()
    if not job.is_configured and job.size > 1:
        job.configure(None, compat.default_timeout())
    # An objective may end as a script does, with trainer.end() or destroy_process_group().
    with job.call(name), compat.keeping_default_group() if job.size > 1 else nullcontext():
        with hub_lookups.asking_once():
            yield job
        zero.agree_on_ids(job.group)


@functools.cache
def _watch_for_trainers() -> None:
    """Make any Trainer a part of the trial that uses it. An objective that has none never imports transformers."""
    when_imported(
        "transformers.training_args",
        lambda module: apply_for_good(module.TrainingArguments, "__post_init__", _keep_batch),
    )
    if "transformers.trainer" in sys.modules:
        _install()
    else:
        when_imported("transformers.trainer", lambda module: apply_for_good(module.Trainer, "__init__", _install_first))


def _keep_batch(original: Callable[..., None], args: "TrainingArguments", *rest: object) -> None:
    """Arguments without our mixin derive values from the global batch too, as GRPO's generation batch."""
    from hf_ddp_ext.trials import trial_arguments

    with trial_arguments.keeping_global_batch(args):
        original(args, *rest)


def _install_first(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    """Our modules cannot be imported along with transformers, since it may be one of them that is importing it."""
    _install()
    original(*args, **kwargs)


def _install() -> None:
    from hf_ddp_ext import callback

    callback.install()
