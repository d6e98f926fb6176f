"""The runs that train: a trial, and the final run."""

import json
import logging
import os
import sys
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_ddp_ext.errors import SearchRefused
from hf_ddp_ext.log import nearest
from hf_ddp_ext.runner import compat
from hf_ddp_ext.runner.child import refusals
from hf_ddp_ext.runner.child.script_run import Ending, Run, resume_argument
from hf_ddp_ext.runner.script.hooks import Train
from hf_ddp_ext.runner.task import ChildResult, ChildTask, FinalRun, Surroundings, TrialRun
from hf_ddp_ext.search.rpc import Caller
from hf_ddp_ext.search.study.folders import StaleStates
from hf_ddp_ext.search.worker.active_trial import ActiveTrial
from hf_ddp_ext.search.worker.shared_trial import SharedTrial
from hf_ddp_ext.trials.scoring import seeds
from hf_ddp_ext.trials.scoring.score_messages import Score, ScoreRequest

if TYPE_CHECKING:
    from transformers import Trainer

    from hf_ddp_ext.runner.child.saving import TrialSaving
    from hf_ddp_ext.trials.scoring.scorer import Scorer


class ScoredRun(Run):
    """A run whose trainers a `Scorer` follows. `active` is None for the final run."""

    def __init__(
        self,
        task: ChildTask,
        request: ScoreRequest,
        active: ActiveTrial | None,
        surroundings: Surroundings,
        ending: Ending,
    ) -> None:
        super().__init__(task, surroundings, ending)
        self._request = request
        self._active = active
        self._scorer: Scorer | None = None
        self._has_trained = False
        self._logged: dict[str, float] = {}

    def meet_logged(self, numbers: dict[str, float]) -> None:
        if not numbers.keys().isdisjoint(self._request.metric.spellings):
            self._files.before_scoring()
        self._logged |= numbers

    def meet_trainer(self, trainer: "Trainer") -> None:
        from hf_ddp_ext.trials.scoring.scorer import Scorer

        super().meet_trainer(trainer)
        self._scorer = self._scorer or Scorer(self._request, self._active, self._patcher, self._on_news)
        self._scorer.equip(trainer)

    def _on_news(self) -> None:
        self._files.before_scoring()

    def _score(self) -> Score:
        """Return the run's score. Call it on rank 0, when the score is complete."""
        assert self._scorer is not None
        metric = self._request.metric
        if metric.file_and_key:
            self._files.before_scoring()
            self._logged[metric.name] = self._read_score(*metric.file_and_key)
        return self._scorer.conclude(self._logged)

    def _read_score(self, file: str, key: str) -> float:
        compat.flush_files()
        path = next((each for each in self._places_of(file) if self._files.is_own(each) and os.path.isfile(each)), None)
        if path is None:
            raise SearchRefused(f"{self._task.script.name} has not written {file}, from which the score is to be read.")
        try:
            numbers = dict(_numbers_in(json.loads(Path(path).read_bytes())))
        except ValueError as error:
            raise SearchRefused(
                f"{file} is not JSON ({error}). Let the script write its score with json.dump."
            ) from None
        if key not in numbers:
            raise SearchRefused(f"{file} has no number at {key!r}.{nearest(key, numbers)} It has {list(numbers)[:20]}.")
        return numbers[key]

    def _places_of(self, file: str) -> list[str]:
        """Return where a file may be. One in the script's output folder lies in the trial's, if it was given that."""
        parts = Path(file).parts
        inside = [os.path.join(self._task.output_dir or "", *parts[start:]) for start in range(1, len(parts))]
        return [*(inside if self._task.output_dir else []), file]


def _numbers_in(value: object, key: str = "") -> list[tuple[str, float]]:
    """Return each number in a JSON value, with its keys joined by dots."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [found for name, part in items for found in _numbers_in(part, f"{key}.{name}" if key else str(name))]
    return [(key, float(value))] if isinstance(value, Real) and not isinstance(value, bool) else []


class Trial(ScoredRun):
    """A run whose trainers are part of a trial, as under `optimize`. It ends when its score is complete."""

    def __init__(
        self, task: ChildTask, trial: TrialRun, surroundings: Surroundings, caller: Caller, ending: Ending
    ) -> None:
        shared = SharedTrial(trial.order.number, caller, int(os.environ.get("RANK", 0)) == 0)
        self._trial = active = ActiveTrial(shared, trial.order, task.stands_in_for, StaleStates(None))
        active.claimed[task.study_dir] = os.path.basename(task.folder)
        active.may_widen = trial.may_widen
        super().__init__(task, trial.request, active, surroundings, ending)
        self._is_side_by_side = trial.is_side_by_side
        self._writer = surroundings.writer
        self._saving: TrialSaving | None = None
        logging.getLogger("hf_ddp_ext.trial").addHandler(logging.StreamHandler(sys.stdout))

    @property
    def progress(self) -> tuple[int, int] | None:
        return self._trial.progress

    def meet_trainer(self, trainer: "Trainer") -> None:
        from hf_ddp_ext.runner.child.saving import TrialSaving

        super().meet_trainer(trainer)
        self._saving = self._saving or TrialSaving(self._trial, self._writer, self._files, self._is_side_by_side)
        self._saving.equip(trainer)

    def _train(self, trainer: "Trainer", train: Train) -> Any:
        assert self._scorer is not None and self._saving is not None
        if checkpoint := self._earlier_checkpoint(trainer, train):
            self._ending.refuse(refusals.resume_refusal(self._task.script.name, checkpoint))
        self._has_trained = True
        with self._saving.around(trainer, resumes=bool(resume_argument(train))), self._files.in_training():
            return self._scorer.train(trainer, train)

    def _on_news(self) -> None:
        assert self._scorer is not None
        super()._on_news()
        if self._scorer.must_repeat or self._scorer.is_complete:
            try:
                result = self._result()
                self._trial.cleanup.close()
            except SearchRefused as error:
                self._ending.refuse(error)
            self._ending.finish(result)

    def execute(self) -> ChildResult:
        active = self._trial
        with active.activated():
            seeds.seed_run(self._request, self._patcher)
            try:
                self._run_script()
            except (Exception, SystemExit):
                if not (active.has_paused or active.was_pruned):
                    raise
            return self._result()

    def _result(self) -> ChildResult:
        active = self._trial
        result = ChildResult("complete", progress=active.progress, metrics=dict(active.metrics or {}))  # type: ignore[arg-type]
        if active.has_paused or active.was_pruned:
            result.end = "paused" if active.has_paused else "pruned"
        elif self._scorer is None or not self._has_trained:
            raise RuntimeError(f"{self._task.script.name} ended without calling train() on a Trainer.")
        elif self._scorer.must_repeat:
            result.score = Score(None, {}, self._scorer.shape, must_repeat=True)
        elif active.is_leader:
            result.score = self._score()
        return result


class Final(ScoredRun):
    """Does what `hf-ddp run` does, and only watches: whether it trains, what it scores, and what it writes."""

    def __init__(self, task: ChildTask, final: FinalRun, surroundings: Surroundings, ending: Ending) -> None:
        super().__init__(task, final.request, None, surroundings, ending)

    def meet_trainer(self, trainer: "Trainer") -> None:
        from hf_ddp_ext.trials import hub_push

        super().meet_trainer(trainer)
        hub_push.leave_out_own_files()

    def _train(self, trainer: "Trainer", train: Train) -> Any:
        from hf_ddp_ext.trainer.checkpoint import checkpoints

        assert self._scorer is not None
        earlier = self._earlier_checkpoint(trainer, train)
        first_step = (earlier and checkpoints.step_of(earlier)) or 0
        with self._files.in_training():
            output = self._scorer.train(trainer, train)
        self._has_trained |= trainer.state.global_step > first_step
        return output

    def execute(self) -> ChildResult:
        self._run_script()
        if not self._has_trained:
            raise RuntimeError(f"{self._task.script.name} has ended without training for a single step.")
        return ChildResult("complete", self._score() if int(os.environ.get("RANK", 0)) == 0 else None)

    def after_exit_handlers(self, result: ChildResult) -> None:
        super().after_exit_handlers(result)
        result.written = self._files.results()
