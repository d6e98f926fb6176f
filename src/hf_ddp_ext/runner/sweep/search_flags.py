"""The flags of `sweep`, `tune` and `compare` that are not the launcher's."""

import math
from dataclasses import dataclass

from hf_ddp_ext.tuner.budget import DEFAULT_TRAININGS, USUAL_SEEDS, Budget


@dataclass
class SearchFlags:
    """docs/reference.md describes each."""

    storage: str | None = None
    study_name: str | None = None
    ranks_per_trial: int | None = None
    parallel: int | None = None
    scheduler: str | None = None
    count: int | None = None
    allow_changes: bool = False
    timeout: float | None = None
    trial_timeout: float | None = None
    keep_checkpoints: str | None = None
    dry_run: bool = False
    no_final_run: bool = False
    seed: int | None = None
    seeds: int | None = None
    budget: int | None = None
    rate: list[str] | None = None
    tune: bool = False
    expect: str | None = None

    def budget_for(self, method: str, began: float) -> Budget:
        if method == "tune":
            return Budget.for_tuning(self.budget, self.seeds, began, self.timeout, not self.no_final_run)
        budget = Budget.until(began, self.timeout)
        budget.has_final_run = not self.no_final_run and method != "compare"
        budget.most_seeds = self.seeds or (USUAL_SEEDS if method == "compare" else 0)
        budget.trainings = self.budget or (2 * DEFAULT_TRAININGS if self.tune else math.inf)
        return budget

    def side_by_side(self) -> list[str]:
        given = {"--parallel": self.parallel, "--ranks-per-trial": self.ranks_per_trial}
        return [f"{flag}={count}" for flag, count in given.items() if count]
