"""The one progress display of a search."""

import time

import optuna
from tqdm.auto import tqdm

from hf_ddp_ext.log import logger


class Progress:
    """A bar, or with disable_tqdm one line for each trial."""

    def __init__(self, total: int | None, timeout: float | None, as_lines: bool) -> None:
        self._total, self._timeout, self._began, self._done = total, timeout, time.monotonic(), 0
        layout = "{percentage:3.0f}%|{bar}| {desc}" if total else "{desc}"
        self._bar = None if as_lines else tqdm(total=total, bar_format=layout, desc="trial 1 is running")

    def advance(self, study: optuna.Study) -> None:
        self._done += 1
        elapsed = time.monotonic() - self._began
        estimates = [] if self._timeout is None else [self._timeout - elapsed]
        estimates += [elapsed / self._done * (self._total - self._done)] if self._total else []
        left = f", {tqdm.format_interval(max(0, min(estimates)))} left" if estimates else ""
        text = f"trial {self._done}{f' of {self._total}' if self._total else ''} done, {_best(study)}{left}"
        if self._bar is None:
            logger.info(f"Search: {text}")
        else:
            self._bar.set_description_str(text, refresh=False)
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _best(study: optuna.Study) -> str:
    if len(study.directions) > 1:
        return f"{len(study.best_trials)} best so far"
    try:
        best = study.best_trial
    except ValueError:
        return "no best yet"
    return f"best so far {best.value:.4g} (trial {best.number})"
