"""The console of a search: one line for each finished trial, and one progress bar."""

import time

import optuna
from optuna.trial import FrozenTrial, TrialState
from tqdm.auto import tqdm

from hf_ddp_ext.log import logger


class Progress:
    """Shows a bar, or with `as_lines` puts what the bar would say at the end of each trial's line."""

    def __init__(self, total: int | None, timeout: float | None, as_lines: bool) -> None:
        self._total, self._timeout, self._began, self._done = total, timeout, time.monotonic(), 0
        layout = "{percentage:3.0f}%|{bar}| {desc}" if total else "{desc}"
        self._bar = None if as_lines else tqdm(total=total, bar_format=layout, desc="the first trial is running")

    def advance(self, study: optuna.Study, trial: FrozenTrial) -> None:
        self._done += 1
        elapsed = time.monotonic() - self._began
        estimates = [] if self._timeout is None else [self._timeout - elapsed]
        estimates += [elapsed / self._done * (self._total - self._done)] if self._total else []
        left = f", {tqdm.format_interval(max(0, min(estimates)))} left" if estimates else ""
        status = f"{self._done}{f' of {self._total}' if self._total else ''} done, {_best(study)}{left}"
        say = logger.warning if trial.state == TrialState.FAIL else logger.info
        if self._bar is None:
            say(f"{_describe(trial)} [{status}]")
            return
        with self._bar.external_write_mode(self._bar.fp):
            say(_describe(trial))
        self._bar.set_description_str(status, refresh=False)
        self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _describe(trial: FrozenTrial) -> str:
    params = ", ".join(f"{name}={_short(value)}" for name, value in trial.params.items())
    end = {
        TrialState.COMPLETE: f"scored {', '.join(map(_short, trial.values or ()))}",
        TrialState.PRUNED: "was pruned" + ("" if trial.last_step is None else f" at step {trial.last_step}"),
    }.get(trial.state, "failed")
    failure = f": {trial.user_attrs['failure']}" if trial.state == TrialState.FAIL else ""
    return f"Trial {trial.number} {end}" + (f" with {params}" if params else "") + failure


def _short(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else f"{value!s:.60}"


def _best(study: optuna.Study) -> str:
    if len(study.directions) > 1:
        return f"{len(study.best_trials)} best so far"
    try:
        best = study.best_trial
    except ValueError:
        return "no best yet"
    return f"best so far {best.value:.4g} (trial {best.number})"
