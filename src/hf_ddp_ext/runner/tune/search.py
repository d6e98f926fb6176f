"""`hf-ddp tune`: the script's own values, a ladder of learning rates, a few other values, and a verdict."""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path

import optuna
from optuna.trial import FrozenTrial, TrialState
from tqdm import tqdm

from hf_ddp_ext import masking
from hf_ddp_ext.log import logger
from hf_ddp_ext.runner.child.listings import SWEEP_FILE
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.sweep import checking
from hf_ddp_ext.runner.sweep.ledger import relative
from hf_ddp_ext.runner.sweep.objective import Draw
from hf_ddp_ext.runner.sweep.record import SweepRecord
from hf_ddp_ext.runner.sweep.search import Sweep, show
from hf_ddp_ext.runner.sweep.verdict import FEWEST_SEEDS, Verdict
from hf_ddp_ext.runner.tune import knobs, ladder
from hf_ddp_ext.search.context import SearchContext
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.study import results
from hf_ddp_ext.search.study.describe import best_trials
from hf_ddp_ext.search.study.records import StudyRecord, TrialRecord
from hf_ddp_ext.search.worker.shared_trial import SharedTrial

DEFAULT_BUDGET = 12
_USUAL_SEEDS, _MOST_SEEDS = 3, 5
_CLEAR_GAIN = 0.25


class Tune(Sweep):
    """Each trial follows from the study's earlier ones, so the same command goes on where another stopped."""

    @property
    def _budget(self) -> int:
        return self._flags.budget or DEFAULT_BUDGET

    def _prepare(self) -> list[str]:
        findings = self._setting.findings
        metric = self._file.metric
        if not metric.name:
            chosen = findings.best_metric[0] if findings.best_metric else "loss"
            metric.name = chosen if chosen.startswith("eval_") else f"eval_{chosen}"
        lines = super()._prepare()
        self._name, self._own = knobs.rate(findings, self._script.name)
        more = "a few other values, " if self._budget > DEFAULT_BUDGET else ""
        plan = (
            f"The plan is to {metric.goal} {metric.name}: first your own {self._name}={self._own:g}, then rates "
            f"{ladder.STEP} times apart, {more}and then a verdict from fresh seeds. That takes at most "
            f"{self._budget} trainings."
        )
        return [*lines, plan]

    def _say_commands(self) -> None:
        for factor in (1, ladder.STEP, 1 / ladder.STEP):
            show(self._setting.command_for(self._constants() | {self._name: float(f"{self._own * factor:.2g}")}, ""))

    def _pruner(self) -> optuna.pruners.BasePruner:
        return _Hopeless()

    def _arrange(self, options: Options, known: SearchContext) -> int | None:
        StudyRecord.update(self._study, baseline=StudyRecord.of(self._study).baseline or {self._name: self._own})
        known.plan = self._plan
        self._began = time.monotonic()
        return self._budget - 2 * FEWEST_SEEDS

    def _draw(self, trial: SharedTrial) -> Draw:
        values: dict[str, Value] = {}
        for name, value in trial.system_attrs["fixed_params"].items():
            suggest = trial.suggest_int if isinstance(value, int) else trial.suggest_float
            values[name] = suggest(name, 1e-12, 1e4, log=True) if name == self._name else suggest(name, 0, 10**9)  # type: ignore[arg-type]
        shown = self._constants() | values
        if values == {self._name: self._own}:
            return Draw(self._constants(), shown, {"looks_early": True, "keeps_model": "always"})
        return Draw(shown, None, {"looks_early": True})

    # Choosing the next trial.

    def _trials(self) -> list[FrozenTrial]:
        return [trial for trial in self._study.get_trials(deepcopy=False) if not TrialRecord.of(trial).replaced]

    def _score(self, trial: FrozenTrial) -> float:
        return math.inf if trial.state != TrialState.COMPLETE else _sign(self._study) * trial.values[0]

    def _spent(self) -> float:
        """Return the cost of the trials so far, in whole trainings, and of the final run if that must train."""
        cut = [TrialRecord.of(trial).progress if trial.state == TrialState.PRUNED else None for trial in self._trials()]
        trials = sum(progress[0] / progress[1] if progress else 1 for progress in cut)
        return trials + SweepRecord.of(self._study).writes_in_training

    def _plan(self, study: optuna.Study) -> bool:
        values = self._next_values()
        if values:
            study.enqueue_trial(dict(values))
        return bool(values)

    def _next_values(self) -> Mapping[str, Value] | None:
        trials = self._trials()
        if not trials:
            return {self._name: self._own}
        queued = [trial.system_attrs["fixed_params"] for trial in trials]
        rates = [
            (values[self._name], trial)
            for values, trial in zip(queued, trials, strict=True)
            if len(values) == 1 and self._name in values
        ]
        scores = {rate: self._score(trial) for rate, trial in rates if trial.state.is_finished()}
        running = [rate for rate, trial in rates if not trial.state.is_finished()]
        # A gain that is plain to see needs few seeds, and so does no rate at all.
        baseline = scores.get(self._own, 0.0)
        is_clear = baseline == math.inf or baseline - min(scores.values(), default=0.0) > _CLEAR_GAIN * abs(baseline)
        earlier = [rate for each in self._earlier if isinstance(rate := each.get(self._name), float)]
        untried = [ladder.Rate(rate, False) for rate in earlier if ladder.is_new(rate, [*scores, *running])]
        rate = untried[0] if untried else ladder.next_rate(self._own, scores, running)
        seeds = FEWEST_SEEDS if rate and (rate.extends or is_clear) else _USUAL_SEEDS
        if self._spent() + 1 > self._budget - 2 * seeds:
            return None
        if rate:
            return {self._name: rate.value}
        is_idle = all(trial.state.is_finished() for trial in trials)
        return (
            self._next_change(queued)
            if is_idle and self._budget > DEFAULT_BUDGET and best_trials(self._study)
            else None
        )

    def _next_change(self, queued: list[dict[str, Value]]) -> Mapping[str, Value] | None:
        best = self._study.best_trial
        steps = (TrialRecord.of(best).progress or [0, 0])[1]
        for change in knobs.others(self._setting.findings, self._file.metric, steps):
            if not any(change.items() <= values.items() for values in queued):
                return best.params | change
        return None

    def _after_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        super()._after_trial(study, trial)
        if trial.params == {self._name: self._own} and trial.state == TrialState.COMPLETE:
            rounds = math.ceil((self._budget - 1) * self._size / self._job.size)
            seconds = time.monotonic() - self._began
            one, rest = map(tqdm.format_interval, (seconds, rounds * seconds))
            logger.info(f"One training took {one}, so the rest should take at most about {rest}.")

    # The verdict.

    def _seeds(self) -> int:
        best = self._study.best_trial
        baseline = results.baseline_of(self._study)
        if baseline is not None and baseline.state == TrialState.COMPLETE and baseline.value == best.value:
            checking.store(
                self._study, best.number, Verdict("no_difference", "No other value did better, so keep your values.")
            )
            return 0
        wanted = self._flags.seeds or (_MOST_SEEDS if self._budget > DEFAULT_BUDGET else _USUAL_SEEDS)
        return max(FEWEST_SEEDS, min(wanted, int((self._budget - self._spent()) / 2)))

    def _chosen(self) -> tuple[FrozenTrial, dict[str, Value]]:
        """The script's files stay those of its own values, unless the others have proved better."""
        verdict = results.verdict_of(self._study)
        baseline = results.baseline_of(self._study)
        if baseline is None or baseline.state != TrialState.COMPLETE or (verdict and verdict["outcome"] == "better"):
            return super()._chosen()
        return baseline, self._constants()

    def _print_findings(self) -> None:
        super()._print_findings()
        if not best_trials(self._study):
            return
        rate = self._study.best_params[self._name]
        tried = [trial.params[self._name] for trial in self._trials() if self._name in trial.params]
        if rate in (min(tried), max(tried)):
            show(
                f"{self._name}={rate:g} lies at the edge of the rates that were tried. A larger --budget may do better."
            )
        path = Path(self._setting.study_folder if self._setting.takes_output_dir else self._setting.root, SWEEP_FILE)
        path.write_text(self._sweep_file(rate), encoding="utf-8")
        show(f"To search further: hf-ddp sweep {relative(str(path))}")

    def _sweep_file(self, rate: float) -> str:
        """Each value is written as JSON, which is also YAML, and in which text stays text."""
        setting = self._setting
        words = ["python", *self._script.words, *self._file.command.arguments]
        words += [f"{setting.output_word}={setting.given_root}"] if setting.output_word else []
        fixed = {name: value for name, value in self._values_of(self._study.best_trial).items() if name != self._name}
        bounds = {"min": float(f"{rate / ladder.STEP:.2g}"), "max": float(f"{rate * ladder.STEP:.2g}")}
        parameters: dict[str, object] = {self._name: {"distribution": "log_uniform_values", **bounds}}
        parameters |= {name: {"value": value} for name, value in fixed.items() if not masking.is_secret(name, value)}
        metric = {"name": self._file.metric.name, "goal": self._file.metric.goal}
        top = {"command": masking.mask_command(words), "method": "bayes", "run_cap": 20, "metric": metric}
        lines = [f"{key}: {json.dumps(value)}" for key, value in top.items()]
        return "\n".join(
            [*lines, "parameters:", *(f"  {name}: {json.dumps(each)}" for name, each in parameters.items()), ""]
        )


def _sign(study: optuna.Study) -> int:
    return 1 if study.direction.name == "MINIMIZE" else -1


class _Hopeless(optuna.pruners.BasePruner):
    """Compares a trial with the best complete one. The baseline is never cut, since its files may be wanted."""

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        leaders = best_trials(study)
        if not leaders or trial.params == StudyRecord.of(study).baseline:
            return False
        curve, leader = (
            {step: _sign(study) * value for step, value in each.intermediate_values.items()}
            for each in (trial, leaders[0])
        )
        last_step = (TrialRecord.of(leaders[0]).progress or [0, 0])[1]
        return ladder.is_hopeless(curve, leader | {last_step: _sign(study) * leaders[0].values[0]}, last_step)
