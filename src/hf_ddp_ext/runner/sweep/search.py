"""A sweep, as each agent runs it: probe the script, open the study, search, judge, and leave the winner's files."""

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import optuna
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.distributed import compat, start
from hf_ddp_ext.environments import detect
from hf_ddp_ext.errors import Preempted, SearchRefused, SetupError, StorageError
from hf_ddp_ext.log import logger, table
from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.runner.agent.supervisor import Agent
from hf_ddp_ext.runner.script.flags import Value, as_text
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.script.source import Source
from hf_ddp_ext.runner.sweep import changes, checking, guards, opening
from hf_ddp_ext.runner.sweep.ledger import Ledger, relative
from hf_ddp_ext.runner.sweep.objective import Draw, ScriptObjective
from hf_ddp_ext.runner.sweep.opening import Flags
from hf_ddp_ext.runner.sweep.record import FirstFailures, SweepRecord
from hf_ddp_ext.runner.sweep.setting import Setting
from hf_ddp_ext.runner.sweep_file import sampling
from hf_ddp_ext.runner.sweep_file.file import SweepFile, is_constant
from hf_ddp_ext.runner.sweep_file.parameters import Stored
from hf_ddp_ext.runner.task import Final, Inputs, Result
from hf_ddp_ext.search.context import SearchContext
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.run import Search
from hf_ddp_ext.search.study import results
from hf_ddp_ext.search.study.describe import best_trials
from hf_ddp_ext.search.study.records import StudyRecord, TrialRecord
from hf_ddp_ext.search.worker.shared_trial import SharedTrial

T = TypeVar("T")


class Sweep:
    """One agent's part of a sweep. Only rank 0 has the study. `Tune` overrides how the trials are chosen."""

    def __init__(
        self, script: Script, file: SweepFile, flags: Flags, earlier: Sequence[Mapping[str, object]] = ()
    ) -> None:
        """`earlier` has the values of `--start-from`."""
        self._script = script
        self._file = file
        self._flags = flags
        self._earlier = earlier
        self._failures = FirstFailures()
        self._is_open = False

    def run(self) -> int:
        """Collective. Return the exit code, which is the same on all ranks."""
        if place := detect.detect(os.environ):
            start.start_group(place, True, "gloo", 1800, start.join_timeout(None), is_quiet=True)
        self._job = job = jobs.current()
        if job.size > 1:
            job.configure(None, compat.default_timeout())
        self._size = self._flags.ranks_per_trial or job.size
        try:
            with job.call("the sweep"):
                code = self._run()
        except (SetupError, SearchRefused, StorageError) as error:
            code = 2
            if job.rank == 0:
                logger.error(
                    getattr(getattr(error, "report", None), "cause", "").rpartition("SearchRefused: ")[2] or str(error)
                )
            if self._is_open and not isinstance(error, StorageError):
                self._failures.forgive(self._study)
        except (Preempted, KeyboardInterrupt):
            if self._is_open:
                self._print_findings()
                logger.warning(
                    "The sweep was interrupted. Run the same command to go on, and to get the winner's files."
                )
            raise
        with job.call("the end of the sweep"):  # a launcher would end rank 0 before it has spoken
            return job.group.broadcast_object("the sweep's exit code", code)

    def _run(self) -> int:
        job = self._job
        if job.size % self._size:
            divisors = ", ".join(str(each) for each in range(1, job.size + 1) if job.size % each == 0)
            raise SetupError(
                f"--ranks-per-trial {self._size} does not divide the job's {job.size} ranks. Use {divisors}."
            )
        self._setting = setting = Setting(self._script, self._file, job.size)
        source = Source(self._script)
        with closing(Agent(job, source)) as self._agent:
            probed = setting.probe(job, self._agent, source, self._size, self._flags.trial_timeout)
            self._on_rank_0(self._say_plan, self._prepare())
            if self._flags.dry_run:
                self._on_rank_0(self._say_commands)
                return 0
            setting.root, outputs = self._on_rank_0(self._open, probed)
            stops_early = bool(self._file.hyperband or self._flags.scheduler)
            self._objective = ScriptObjective(setting, self._agent, outputs, stops_early)
            self._search()
            if not self._on_rank_0(self._has_winner):
                return 1
            self._check_on_fresh_seeds()
            has_files = self._leave_files()
        self._on_rank_0(self._print_findings)
        return 0 if has_files and not self._on_rank_0(lambda: self._failures.has_stopped) else 1

    def _on_rank_0(self, action: Callable[..., T], *args: object) -> T:
        """Collective: return what `action` returns on rank 0. If it raises there, all ranks do."""
        own = action(*args) if self._job.rank == 0 else None
        return self._job.group.broadcast_object("the study", own)  # type: ignore[return-value]

    # Before the trials.

    def _prepare(self) -> list[str]:
        """Settle what depends on the probe, and return the lines that say so."""
        findings = self._setting.findings
        metric = self._file.metric
        metric.settle_goal(findings.best_metric)
        routes = [(name, f"goes to {route}") for name, route in findings.routes.items()]
        lines = [f"In {self._script.name}:\n{table(routes)}"] if routes else []
        if findings.has_eval_dataset or not metric.may_be_of_validation:
            return lines
        if findings.evaluates_other_data and self._flags.scheduler:
            raise SetupError(
                "--scheduler evaluates during training, so the script must give its Trainer an eval_dataset."
            )
        if findings.evaluates_other_data:
            return lines
        if findings.why_no_holdout is None:
            return [
                *lines,
                "The script has no evaluation data, so a tenth of its training rows are held out in every trial.",
            ]
        if metric.canonical_name.startswith("eval_"):
            raise SetupError(
                f"{self._script.name} has no evaluation data, and {findings.why_no_holdout}. Give its Trainer an "
                "eval_dataset, or name a metric that it logs in training, such as train/reward or train/loss."
            )
        return lines

    def _say_plan(self, lines: list[str]) -> None:
        for line in lines:
            logger.info(line)

    def _say_commands(self) -> None:
        for values in sampling.first_values(self._file, self._flags.seed):
            show(self._setting.command_for(values, self._setting.root))

    def _pruner(self) -> optuna.pruners.BasePruner:
        return sampling.pruner_for(self._file)

    def _open(self, probed: Result) -> tuple[str, list[str]]:
        """Return the folder of the trials, and the script's known outputs."""
        setting = self._setting
        self._study = study = opening.open_study(setting, self._flags, self._pruner(), self._job.progress)
        self._is_open = True
        self._ledger = Ledger(study)
        self._ledger.note_inputs(Inputs(probed.read, probed.made))
        record = SweepRecord.of(study)
        if setting.takes_output_dir:
            return setting.root, record.outputs
        SweepRecord.update(study, root=record.root or relative(setting.root))  # a script may put the time in its name
        return os.path.abspath(record.root or setting.root), record.outputs

    # The trials.

    def _draw(self, trial: SharedTrial) -> Draw:
        return Draw(sampling.values_of(self._file, partial(sampling.suggest, trial)))

    def _arrange(self, options: Options, known: SearchContext) -> int | None:
        """On rank 0: set the limits of this command, and return how many trials it will run, if that is known."""
        study, file = self._study, self._file
        self._queue_earlier()
        options.n_trials = self._flags.count
        options.max_trials = None if file.run_cap is None else file.run_cap + len(SweepRecord.of(study).false_starts)
        begun = sum(each.state != TrialState.WAITING and not TrialRecord.of(each).replaced for each in study.trials)
        limits = [options.n_trials, None if options.max_trials is None else options.max_trials - begun]
        limits += [study.sampler.trials_left(study)] if isinstance(study.sampler, sampling.GridSampler) else []
        left = min((each for each in limits if each is not None), default=None)
        if any(file.metric.is_reached_by(trial.values[0]) for trial in best_trials(study)):
            logger.info(f"The target of {file.metric.target:g} has been reached, so no new trial starts.")
            options.n_trials = 0
        elif options.max_trials is not None and begun + (options.n_trials or 1) > options.max_trials:
            room = f"leaves room for only {left} more trials" if left and left > 0 else "has been reached"
            logger.info(f"The file's run_cap of {file.run_cap} {room}. Raise it for more.")
        elif left is None:
            logger.info("With neither run_cap nor --count, the sweep goes on until `hf-ddp study stop` or Ctrl-C.")
        return left

    def _queue_earlier(self) -> None:
        """A value that this file does not search, or that lies outside its range, is left to the sampler."""
        searched = self._file.searched
        for values in self._earlier if not self._study.get_trials(deepcopy=False) else ():
            usable = {name: value for name, value in values.items() if name in searched and searched[name].holds(value)}  # type: ignore[arg-type]
            usable = {name: value for name, value in usable.items() if sampling.is_on_grid(searched[name], value)}  # type: ignore[arg-type]
            if usable:
                self._study.enqueue_trial(usable, skip_if_exists=True)
            else:
                logger.warning(f"--start-from: none of {values} lies in this file's ranges, so they are not tried.")

    def _options(self, **more: Any) -> Options:
        flags = self._flags
        options = Options(direction=self._file.metric.goal, ranks_per_trial=self._size, catch=(Exception,), **more)
        return replace(options, trial_timeout=flags.trial_timeout, allow_changes=flags.allow_changes)

    def _search(self) -> None:
        flags = self._flags
        options = self._options(scheduler=flags.scheduler, keep_checkpoints=flags.keep_checkpoints)
        known = SearchContext(has_table=True)
        if self._job.rank == 0:
            options.study = self._study
            known.serve = self._ledger.serve
            left = self._arrange(options, known)
            most_kept = self._job.size // self._size + 1 if flags.keep_checkpoints == "best" else None
            # Under the scheduler, few trials get far enough to save much.
            disk = guards.DiskCheck(left and (left // 8 if flags.scheduler else left - 1), most_kept)
            options.callbacks = [guards.show_failure, self._failures, self._after_trial, disk]
        search = Search(self._job, options)
        search.run(self._objective.drawing_by(self._draw), known)
        search.raise_if_unfinished()

    def _after_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        guards.refuse_if_all_alike(study, self._file, is_over=False)
        if trial.state == TrialState.COMPLETE and self._file.metric.is_reached_by(trial.values[0]):
            study.stop()

    def _has_winner(self) -> bool:
        study, failures = self._study, self._failures
        guards.refuse_if_all_alike(study, self._file, is_over=True)
        if failures.has_stopped or (failures.trials and not best_trials(study)):
            failures.forgive(study)
            also = (
                ""
                if changes.has_only_false_starts(study)
                else " If you change a list of values, also pass --study-name."
            )
            logger.error(
                f"The sweep has stopped, because this command's first {len(failures.trials)} trial(s) all failed. They "
                f"do not count toward run_cap or the grid. Correct the error above, and run the command again.{also}"
            )
        elif not best_trials(study):
            logger.error(results.why_none_succeeded(study))
        return bool(best_trials(study))

    # After the trials.

    def _constants(self) -> dict[str, Value]:
        return {name: each.restore(each.at(0)) for name, each in self._file.parameters.items() if is_constant(each)}  # type: ignore[arg-type]

    def _values_of(self, trial: FrozenTrial) -> dict[str, Value]:
        """Return the values that a trial had, although the file may no longer search all of them."""
        searched = self._file.searched
        own = {
            name: searched[name].restore(value) if name in searched else _decoded(value)
            for name, value in trial.params.items()
        }
        return self._constants() | own

    def _seeds(self) -> int:
        """On rank 0: return the most fresh seeds that each side of the verdict gets."""
        return self._flags.seeds or 0

    def _check_on_fresh_seeds(self) -> None:
        seeds = self._on_rank_0(self._seeds)
        if not seeds:
            return
        values = self._on_rank_0(lambda: self._values_of(self._study.best_trial))
        options, known = (
            self._options(pruner=optuna.pruners.NopPruner(), show_progress_bar=False),
            SearchContext(is_silent=True),
        )
        if self._job.rank == 0:
            checks = checking.Checks(self._study, self._study.best_trial.number, self._file.metric, seeds)
            options.callbacks = [checks.note]
            known.plan = checks.plan
            known.serve = self._ledger.serve
        search = Search(self._job, options)
        search.run(self._objective.drawing_by(lambda trial: checking.draw(trial, values, self._constants())), known)
        search.raise_if_unfinished()
        if self._job.rank == 0:
            checks.conclude()

    def _chosen(self) -> tuple[FrozenTrial, dict[str, Value]]:
        """On rank 0: return the trial whose files the script should leave, and the values to run it with."""
        return self._study.best_trial, self._values_of(self._study.best_trial)

    def _final_run(self) -> tuple[list[int], dict[str, Value], str, list[str]] | None:
        """Return None if the script's files are the chosen trial's already."""
        trial, values = self._chosen()
        record, own = SweepRecord.of(self._study), TrialRecord.of(trial)
        stamp = [trial.number, len(self._study.get_trials(deepcopy=False)), sum(map(len, record.checks.values()))]
        if record.final_run == stamp and all(map(os.path.exists, record.outputs[:20])):
            return None
        folder = os.path.join(self._setting.root, own.folders[0] if own.folders else f"run-{trial.number}")
        return stamp, values, folder, [] if record.writes_in_training else own.models

    def _leave_files(self) -> bool:
        """Collective: run the script once more, so that all that it saves or pushes is the chosen trial's."""
        job, setting = self._job, self._setting
        if (wanted := self._on_rank_0(self._final_run)) is None:
            return True
        stamp, values, folder, models = wanted
        holders = job.group.all_gather_object("the winner's weights", bool(models) and all(map(os.path.isdir, models)))
        members = max(setting.groups(self._agent, self._size), key=lambda group: any(holders[rank] for rank in group))
        if job.rank == 0:
            how = "with its weights in place of training" if any(holders) else "and it trains again"
            logger.info(f"The script runs once more for trial {stamp[0]}, {how}, to write its files.")
        result = self._agent.run(
            setting.task(Final(models, setting.root), values, folder, setting.root, self._size), members
        )
        if result.end == "preempted":
            raise Preempted
        if job.rank == 0 and result.report:
            tail = "\n".join(result.report.traceback.splitlines()[-20:])
            logger.error(
                f"{tail}\nThat run has failed, so the script's own files may be another trial's. {result.report.cause}"
            )
        elif job.rank == 0:
            SweepRecord.update(self._study, final_run=stamp)
            StudyRecord.update(self._study, model=result.model_folder and [stamp[0], relative(result.model_folder)])
        return result.report is None

    def _print_findings(self) -> None:
        record = SweepRecord.of(self._study)
        causes = [f"held out {record.held_out} of the training rows"] if record.held_out else []
        causes += ["seeded what the script draws before it sets a seed"] if record.drew_unseeded else []
        caveat = [f"The sweep has {' and '.join(causes)}, so that command's score will differ."] if causes else []
        show("\n".join([*results.findings(self._study), *(caveat if best_trials(self._study) else [])]))


def _decoded(stored: Stored) -> Value:
    """A study holds a list as JSON text."""
    with suppress(ValueError):
        if isinstance(stored, str) and isinstance(value := json.loads(stored), list) and as_text(value) == stored:
            return value
    return stored


def show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a pipe on Windows cannot take every character
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
