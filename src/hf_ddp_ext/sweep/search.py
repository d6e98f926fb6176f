"""A sweep, as each rank runs it: check the script, open the study, call `optimize`, and print the result."""

import gc
import hashlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import optuna
from optuna.distributions import check_distribution_compatibility
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from hf_ddp_ext.distributed import compat, start
from hf_ddp_ext.environments.placement import SetupError
from hf_ddp_ext.log import logger, table
from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.monitor.signals import Preempted
from hf_ddp_ext.optimization import optimize
from hf_ddp_ext.runner import hooks
from hf_ddp_ext.runner.script import Script
from hf_ddp_ext.search import storage
from hf_ddp_ext.search.active_trial import SearchRefused
from hf_ddp_ext.search.describe import best_trials, printable
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.progress import quiet_optuna
from hf_ddp_ext.search.recovery import record_of
from hf_ddp_ext.sweep import probe, sampling
from hf_ddp_ext.sweep.command import as_text, for_shell
from hf_ddp_ext.sweep.file import SweepFile, is_constant
from hf_ddp_ext.sweep.parameters import Choices
from hf_ddp_ext.sweep.record import FirstFailures, Record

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


class Sweep:
    """One job's part of a sweep."""

    def __init__(self, script: Script, file: SweepFile, flags: Flags) -> None:
        self._script, self._file, self._flags = script, file, flags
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
                logger.error("The sweep has stopped. Correct the error above, and run the command again.")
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
        job, file, flags = self._job, self._file, self._flags
        size = flags.ranks_per_trial
        if size and job.size % size:
            divisors = ", ".join(str(each) for each in range(1, job.size + 1) if job.size % each == 0)
            raise SetupError(f"--ranks-per-trial {size} does not divide the job's {job.size} ranks. Use {divisors}.")
        with job.call("the start of the sweep"):
            try:
                findings, problem = self._probe(), ""
                limits = self._open_study(job.progress) if job.rank == 0 else {}
            except SetupError as error:
                problem = str(error)
            problems = job.group.all_gather_object("the check of the script and the study", problem)
        if any(problems):
            raise SetupError(next(filter(None, problems)))
        from hf_ddp_ext.sweep.trial import Objective  # only now, so that the script is the first to import transformers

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
            callbacks=[self._failures, self._stop_at_target],
            scheduler=flags.scheduler,
            **limits,
        )

    @property
    def _root(self) -> str:
        return os.path.expanduser(self._output_dir or DEFAULT_OUTPUT_DIR)  # as Trainer does

    def _probe(self) -> probe.Findings:
        """Also find the flag that names the script's output folder, and take it out of the fixed ones."""
        file, command = self._file, self._file.command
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
        file, flags = self._file, self._flags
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
            forgiven = Record.of(study).false_starts
        except (ValueError, OSError, ImportError, SQLAlchemyError) as error:
            raise SetupError(
                f"The study cannot be opened. {error} (The flags are --storage and --study-name.)"
            ) from None
        self._check_earlier_trials(study)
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

    def _check_earlier_trials(self, study: optuna.Study) -> None:
        file, remedy = self._file, "Pass --study-name to begin a new study."
        trials = study.get_trials(deepcopy=False)
        for name, earlier in {name: each for trial in trials for name, each in trial.distributions.items()}.items():
            try:
                if name in file.searched:
                    check_distribution_compatibility(earlier, sampling.distribution_of(file.searched[name]))
            except ValueError:
                raise SetupError(
                    f"The study {study.study_name!r} has trials with another list or kind of values for {name!r}, "
                    f"which Optuna cannot mix with these. {remedy}"
                ) from None
        constants = {name: each.at(0) for name, each in file.parameters.items() if is_constant(each)}
        metric = file.metric.name.replace("/", "_")
        # Only a digest is stored, because flags may hold access tokens.
        fixed = repr([os.path.basename(self._script.name), file.command.arguments, sorted(constants.items()), metric])
        digest = hashlib.sha256(fixed.encode(errors="replace")).hexdigest()[:16]
        if any(trial.state == TrialState.COMPLETE for trial in trials):
            if Record.of(study).setup not in (None, digest):
                logger.warning(
                    f"The study {study.study_name!r} was begun with another script, metric or fixed flags, so its "
                    f"scores may not be comparable with this job's. {remedy}"
                )
        else:
            replace(Record.of(study), setup=digest).save(study)

    def _stop_at_target(self, study: optuna.Study, trial: FrozenTrial) -> None:
        if (
            trial.value is not None
            and trial.state == TrialState.COMPLETE
            and self._file.metric.is_reached_by(trial.value)
        ):
            study.stop()

    def _conclude(self) -> int:
        assert self._study is not None
        failures, best = self._failures, best_trials(self._study)
        if failures.has_stopped or (failures.trials and not best):
            failures.forgive(self._study)
            first = failures.trials[0].user_attrs
            logger.error(
                f"{first.get('traceback') or first.get('failure')}\nThe sweep has stopped, because its first "
                f"{len(failures.trials)} trial(s) all failed. The first one's error is above. Correct it and run the "
                "command again: these trials do not count toward run_cap or the grid."
            )
            return 1
        self._print_best(self._study)
        return 0 if best else 1

    def _print_best(self, study: optuna.Study) -> None:
        for best in best_trials(study):
            encoding = sys.stdout.encoding or "utf-8"  # a pipe on Windows cannot take every character
            print(self._describe(best).encode(encoding, "backslashreplace").decode(encoding), flush=True)

    def _describe(self, best: FrozenTrial) -> str:
        file, job, record = self._file, self._job, record_of(best)
        known = replace(
            file, parameters={n: p for n, p in file.parameters.items() if is_constant(p) or n in best.params}
        )
        values = sampling.values_of(known, lambda name, _: best.params[name])
        rows = [(name, printable(as_text(values[name]))) for name in known.searched]
        on_one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(job.size)
        words = ["hf-ddp", "run", *(["--nproc-per-node", str(job.size)] if job.size > 1 and on_one_host else [])]
        words += [*self._script.words, *file.command.arguments, *file.command.flags(values)]
        words += [f"{self._output_flag}={os.path.join(self._root, 'best')}"] if self._output_flag else []
        lines = [f"Trial {best.number} is the best, with {file.metric.name} = {best.value:.6g}.", table(rows)]
        for root in record.get("roots", ()):
            folder = Path(root, record["folders"][0], "trainer-0")
            lines.append(f"Its folder: {folder}" if folder.is_dir() else "")
        ranks = "" if on_one_host or job.size == 1 else f", start this on {job.size} ranks as you started the sweep"
        return "\n".join(filter(None, [*lines, f"To train with these values again{ranks}:", f"  {for_shell(words)}"]))
