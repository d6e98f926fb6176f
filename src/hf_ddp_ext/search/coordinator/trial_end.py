"""What the study records of a trial that has ended."""

import math
from collections.abc import Mapping

from optuna.trial import TrialState

from hf_ddp_ext.errors import StudyRefused
from hf_ddp_ext.monitor.report import Report, is_disk_full
from hf_ddp_ext.search import compat
from hf_ddp_ext.search.coordinator.served_trial import ServedTrial
from hf_ddp_ext.search.messages import TrialEnd
from hf_ddp_ext.search.study.records import TrialRecord


def record(served: ServedTrial, outcome: TrialEnd, failure: Report | None, why_stopped: str) -> TrialState:
    """Store a trial's metrics and why it has failed, and return the state to tell the study.

    A trial that was interrupted is marked to run again. So is one that `failure`, which ends the search, has cancelled.
    """
    trial = served.trial
    report = outcome.report
    attrs: dict[str, object] = {}
    if served.metrics and "metrics" not in served.users_attrs:
        attrs["metrics"] = _for_json(served.metrics)
    state = TrialState.FAIL
    if outcome.end == "preempted" or (report and (report == failure or _is_no_fault_of_the_values(report))):
        cause = report.cause if report else why_stopped
        attrs["failure"] = f"Interrupted: {cause}. It runs again when the study is resumed."
        TrialRecord.update(trial.study, trial, replaced=True)
    elif report:
        attrs |= {"failure": report.cause, "failed_rank": report.rank, "traceback": report.traceback}
    elif outcome.end == "pruned":
        state = TrialState.PRUNED
    elif problem := _problem_with(outcome.values, len(trial.study.directions)):
        attrs["failure"] = problem
    else:
        state = TrialState.COMPLETE
        if outcome.best_checkpoint:
            TrialRecord.update(trial.study, trial, best=list(outcome.best_checkpoint))
    compat.set_attrs(trial.study, trial, attrs, {})
    return state


def _is_no_fault_of_the_values(report: Report) -> bool:
    error = report.as_exception()
    return report.is_interrupt or is_disk_full(error) or isinstance(error, StudyRefused)


def _problem_with(values: list[float] | str, directions: int) -> str | None:
    if isinstance(values, list) and len(values) == directions and not any(map(math.isnan, values)):
        return None
    shown = values[0] if isinstance(values, list) and len(values) == 1 else values
    return f"The objective was {shown}, for {directions} direction(s)."


def _for_json(metrics: Mapping[str, object]) -> dict[str, object]:
    def plain(value: object) -> object:
        return value if isinstance(value, int | float) and math.isfinite(value) else str(value)

    return {name: plain(value) for name, value in metrics.items()}
