"""`hf-ddp study status`, as text and as JSON."""

import json
import math
from dataclasses import asdict

import optuna
from optuna.trial import FrozenTrial
from tqdm import tqdm

from hf_ddp_ext.cli.study.summary import RunningJob, Summary, values_of
from hf_ddp_ext.log import name_ranks, table
from hf_ddp_ext.search.study.describe import printable, short, step_of
from hf_ddp_ext.search.study.records import StudyRecord
from hf_ddp_ext.search.study.results import command_of, verdict_of

FORMAT_VERSION = 1
MOST_ROWS = 20
_MOST_CAUSES = 5


def as_text(study: optuna.Study) -> str:
    summary = Summary(study)
    parts = [
        "\n".join(summary.findings),
        "\n".join([f"Study {summary.name!r}. {summary.headline()}", *about_jobs(summary)]),
    ]
    for title, trials in (
        ("Running", summary.having("running")),
        ("Not finished", summary.having("paused", "abandoned", "waiting")),
        ("Finished, best first", [trial for trial in summary.ranked() if trial.state.is_finished()]),
    ):
        if trials:
            more = f"\n  and {len(trials) - MOST_ROWS} more" if len(trials) > MOST_ROWS else ""
            parts.append(f"{title}:\n{table(summary.table(trials[:MOST_ROWS]))}{more}")
    if failures := about_failures(summary):
        more = f"\n  and {len(failures) - _MOST_CAUSES} more causes" if len(failures) > _MOST_CAUSES else ""
        parts.append("Failures by cause:\n  " + "\n  ".join(failures[:_MOST_CAUSES]) + more)
    return "\n\n".join(parts)


def about_jobs(summary: Summary) -> list[str]:
    lines = [_about_job(job) for job in summary.jobs]
    if not lines and summary.having("running"):
        lines.append("The running trials belong to plain Optuna workers, so the time left is not known.")
    elif not lines:
        lines.append("No job is running.")
    if summary.having("abandoned"):
        lines.append("An abandoned trial's job has died. The trial runs again when the search is resumed.")
    return lines


def _about_job(job: RunningJob) -> str:
    done = "" if job.done is None else f"{job.done}{f' of {job.total}' if job.total else ''} done, "
    if job.stopping:
        left = "stopping when its running trials have finished"
    elif job.seconds_left is not None:
        left = f"about {tqdm.format_interval(job.seconds_left)} left"
    elif job.total:
        left = "the time left will be known after its first trial"
    else:
        left = "with no known end"
    return f"A job is running on {printable(job.host)} (process {job.pid}): {done}{left}."


def about_failures(summary: Summary) -> list[str]:
    return [
        f"{len(numbers)} x {short(cause, 200)} ({short(name_ranks(numbers, 'trial'))})"
        for cause, numbers in summary.failures().items()
    ]


def as_json(study: optuna.Study) -> str:
    summary = Summary(study)

    def about(trial: FrozenTrial) -> dict[str, object]:
        return {
            "number": trial.number,
            "state": summary.states[trial.number],
            "values": trial.values,
            "params": values_of(trial),
            "step": step_of(trial),
            "seconds": summary.seconds_of(trial),
        }

    estimates = [job.seconds_left for job in summary.jobs if job.seconds_left is not None and not job.stopping]
    status = {
        "version": FORMAT_VERSION,
        "study": summary.name,
        "directions": [direction.name.lower() for direction in summary.directions],
        "counts": summary.counts(),
        "best": [about(trial) for trial in summary.best],
        "command": command_of(study) if summary.best else None,
        "verdict": None if StudyRecord.of(study).no_winner else verdict_of(study),
        "running": [about(trial) for trial in summary.having("running")],
        "failures": [{"cause": cause, "trials": numbers} for cause, numbers in summary.failures().items()],
        "jobs": [asdict(job) for job in summary.jobs],
        "seconds_left": max(estimates, default=None),
        "trials": [about(trial) for trial in summary.trials],
    }
    return json.dumps(_finite(status), indent=2)


def _finite(value: object) -> object:
    """JSON has no infinity, so such numbers become text."""
    if isinstance(value, dict):
        return {key: _finite(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(part) for part in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
