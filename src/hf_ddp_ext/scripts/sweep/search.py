"""A sweep, as each rank runs it: check the script, open the study, call `optimize`, and print the result."""

import gc
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import optuna
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from hf_ddp_ext.distributed import compat, start
from hf_ddp_ext.errors import Preempted, SearchRefused, SetupError
from hf_ddp_ext.log import logger
from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.optimization import optimize
from hf_ddp_ext.scripts.run import hooks
from hf_ddp_ext.scripts.run.script import Script
from hf_ddp_ext.scripts.sweep import changes, probe, result, sampling
from hf_ddp_ext.scripts.sweep.file import SweepFile
from hf_ddp_ext.scripts.sweep.parameters import Choices
from hf_ddp_ext.scripts.sweep.record import FirstFailures, Record
from hf_ddp_ext.search.coordinator.progress import quiet_optuna
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.study import storage
from hf_ddp_ext.search.study.describe import best_trials
from hf_ddp_ext.search.study.journal_file import journal

JOURNAL = "study.log"
DEFAULT_OUTPUT_DIR = "trainer_output"  # Trainer's own


@dataclass
class Flags:
    """The flags of `hf-ddp sweep` that are not the launcher's."""

    storage: str | None
    study_name: str | None
    ranks_per_trial: int | None
    scheduler: str | None
    count: int | None
    allow_changes: bool


class Sweep:
    """One job's part of a sweep."""

    def __init__(self, script: Script, file: SweepFile, flags: Flags) -> None:
        self._script = script
        self._file = file
        self._flags = flags
        self._output_flag: str | None = None
        self._output_dir: str | None = None
        self._study: optuna.Study | None = None
        """Only rank 0 has it."""
        self._failures = FirstFailures()

    def run(self) -> int:
        """Collective. Return the exit code, which is the same on all ranks."""
        hooks.install()
        start.start_group_if_launched()
        self._job = job = jobs.current()
        if job.size > 1:
            job.configure(None, compat.default_timeout())
        try:
            with compat.keeping_default_group():
                self._search()
            code = self._conclude() if job.rank == 0 else 0
        except SetupError as error:
            code = 2
            if job.rank == 0:
                logger.error(str(error))
        except SearchRefused:
            code = 2
            if self._study:
                self._failures.forgive(self._study)
                logger.error(f"The error above has stopped the sweep. {self._how_to_retry(self._study)}")
        except (Preempted, KeyboardInterrupt):
            if self._study:
                self._print_best(self._study)
                logger.warning("The sweep was interrupted. Run the same command to go on with it.")
            raise
        if job.size == 1:
            return code
        with job.call("the end of the sweep"):  # a launcher would end rank 0 before it has spoken
            return job.group.broadcast_object("the sweep's exit code", code)

    def _search(self) -> None:
        job = self._job
        file = self._file
        flags = self._flags
        size = flags.ranks_per_trial
        if size and job.size % size:
            divisors = ", ".join(str(each) for each in range(1, job.size + 1) if job.size % each == 0)
            raise SetupError(f"--ranks-per-trial {size} does not divide the job's {job.size} ranks. Use {divisors}.")
        with job.call("the start of the sweep"):
            try:
                findings = self._probe()
                problem = ""
                limits = self._open_study(job.progress) if job.rank == 0 else {}
            except SetupError as error:
                problem = str(error)
            problems = job.group.all_gather_object("the check of the script and the study", problem)
        if any(problems):
            raise SetupError(next(filter(None, problems)))
        from hf_ddp_ext.scripts.sweep.trial import (
            Objective,  # only now, so that the script is the first to import transformers
        )

        stops_early = bool(file.hyperband or flags.scheduler)
        objective = Objective(self._script, file, findings, self._output_flag, os.path.abspath(self._root), stops_early)
        # A script's globals are a cycle that holds its model. Frozen, the libraries' objects need not be examined.
        gc.collect()
        gc.freeze()
        optimize(
            objective,
            study=self._study,
            direction=file.metric.goal,
            ranks_per_trial=size,
            catch=(Exception,),
            gc_after_trial=True,
            allow_changes=True,  # a sweep compares its script and its files itself
            callbacks=[self._failures, self._stop_at_target],
            scheduler=flags.scheduler,
            **limits,
        )

    @property
    def _root(self) -> str:
        return os.path.expanduser(self._output_dir or DEFAULT_OUTPUT_DIR)  # as Trainer does

    def _probe(self) -> probe.Findings:
        """Also find the flag that names the script's output folder, and take it out of the fixed ones."""
        file = self._file
        command = self._file.command
        for flag in probe.OUTPUT_FLAGS:
            in_file = file.parameters.pop(flag[2:], None)
            given = command.take_flag(command.dashes + flag[2:])
            if given or isinstance(in_file, Choices):
                self._output_flag, self._output_dir = command.dashes + flag[2:], given or str(in_file.at(0))  # type: ignore[union-attr]
        self._job.position.mark("the script, up to where it parses its flags")
        findings = probe.probe(self._script, file, [f"{self._output_flag}={self._root}"] if self._output_flag else [])
        if self._output_flag is None:
            self._output_flag = next((flag for flag in probe.OUTPUT_FLAGS if flag in findings.flags), None)
            self._output_dir = findings.default_output_dir and str(findings.default_output_dir)
        if not findings.flags and self._job.rank == 0:
            logger.warning(f"The flags of {self._script.name} could not be checked, as it does not use argparse.")
        return findings

    def _open_study(self, progress: Callable[[], None]) -> dict[str, int | None]:
        """Return the limits on the number of trials, as `optimize` takes them."""
        file = self._file
        flags = self._flags
        place = flags.storage or os.path.join(self._root, JOURNAL)
        options = Options(
            storage=place if "://" in place else Path(place).expanduser().absolute(),
            study_name=flags.study_name or file.name,
            direction=file.metric.goal,
            sampler=sampling.sampler_for(file),
            pruner=sampling.pruner_for(file),
            load_if_exists=True,
        )
        try:
            with quiet_optuna():
                study = storage.open_study(options, progress)
                if changes.with_other_values(study, file) and changes.has_only_false_starts(study):
                    logger.info("The file's values have changed and no trial has worked, so the study begins again.")
                    holder = place if "://" in place else journal(Path(place))
                    optuna.delete_study(study_name=study.study_name, storage=holder)
                    study = storage.open_study(options, progress)
            forgiven = Record.of(study).false_starts
        except (ValueError, OSError, ImportError, SQLAlchemyError) as error:
            raise SetupError(
                f"The study cannot be opened. {error} (The flags are --storage and --study-name.)"
            ) from None
        changes.check(study, self._script, file, flags.allow_changes)
        self._study = study
        trials = study.get_trials(deepcopy=False)
        left = None if file.run_cap is None else file.run_cap + len(forgiven)
        count = flags.count
        if any(file.metric.is_reached_by(trial.values[0]) for trial in best_trials(study)):
            logger.info(f"The target of {file.metric.target:g} has been reached, so no new trial starts.")
            count = 0
        elif count is None and left is None and file.method != "grid":
            logger.info("With neither run_cap nor --count, the sweep goes on until `hf-ddp study stop` or Ctrl-C.")
        where = "its database" if "://" in place else place  # a URL may hold a password
        logger.info(f"{'Going on with' if trials else 'Starting'} the study {study.study_name!r} in {where}.")
        return {"n_trials": count, "max_trials": left}

    def _stop_at_target(self, study: optuna.Study, trial: FrozenTrial) -> None:
        if (
            trial.value is not None
            and trial.state == TrialState.COMPLETE
            and self._file.metric.is_reached_by(trial.value)
        ):
            study.stop()

    def _conclude(self) -> int:
        assert self._study is not None
        failures = self._failures
        best = best_trials(self._study)
        if failures.has_stopped or (failures.trials and not best):
            failures.forgive(self._study)
            first = failures.trials[0].user_attrs
            logger.error(
                f"{first.get('traceback') or first.get('failure')}\nThe sweep has stopped, because this command's "
                f"first {len(failures.trials)} trial(s) all failed. The first one's error is above. These trials do "
                f"not count toward run_cap or the grid. {self._how_to_retry(self._study)}"
            )
        self._print_best(self._study)
        return 0 if best and not failures.has_stopped else 1

    @staticmethod
    def _how_to_retry(study: optuna.Study) -> str:
        also = (
            "" if changes.has_only_false_starts(study) else " If you change a list of values, also pass --study-name."
        )
        return f"Correct the error, and run the command again.{also}"

    def _print_best(self, study: optuna.Study) -> None:
        output = [f"{self._output_flag}={os.path.join(self._root, 'best')}"] if self._output_flag else []
        for best in best_trials(study):
            result.show(best, self._script, self._file, output, self._job.size)
