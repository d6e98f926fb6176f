"""`sweep`, `tune` and `compare`, as each agent runs them: probe, search, judge, and end with the final run."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import optuna
from optuna.trial import FrozenTrial

from hf_ddp_ext.distributed import compat, start
from hf_ddp_ext.environments import detect
from hf_ddp_ext.errors import Preempted, RankFailure, SearchRefused, SetupError, StorageError
from hf_ddp_ext.experiment import Conclusion, Experiment, on_rank_0, settle_metric, shape_key
from hf_ddp_ext.log import logger, table
from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.monitor.report import is_disk_full
from hf_ddp_ext.runner.agent import environment
from hf_ddp_ext.runner.agent.supervisor import Agent
from hf_ddp_ext.runner.child import refusals
from hf_ddp_ext.runner.script.source import Source
from hf_ddp_ext.runner.sweep import continuing, final_run, further, guards, names, study_setup
from hf_ddp_ext.runner.sweep.file_plan import FilePlan
from hf_ddp_ext.runner.sweep.record import FirstFailures
from hf_ddp_ext.runner.sweep.script_setup import Launch, Prober, ScriptSetup
from hf_ddp_ext.runner.sweep.search_flags import SearchFlags
from hf_ddp_ext.runner.sweep_file.command import for_shell
from hf_ddp_ext.runner.sweep_file.parameters import Choices
from hf_ddp_ext.runner.task import TrialRun
from hf_ddp_ext.search.context import SearchContext
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.study import effects, results
from hf_ddp_ext.search.study.describe import best_trials, printable, shown_path
from hf_ddp_ext.search.study.records import StudyRecord
from hf_ddp_ext.search.worker.active_trial import ActiveTrial, Paused, PrunedTogether
from hf_ddp_ext.trials.scoring.score_messages import Score, ScoreRequest, Shape
from hf_ddp_ext.tuner import result
from hf_ddp_ext.tuner.plan import Assignment, Plan, TunerPlan
from hf_ddp_ext.tuner.referee import ScoringRecord
from hf_ddp_ext.tuner.reruns import Side
from hf_ddp_ext.tuner.tuner import Start, Tuner

UNEXPECTED_EXIT_CODE = 3


class ScriptCommand:
    """One agent's part of a command. `compare` has two setups. Only rank 0 has the study."""

    def __init__(
        self, setups: Sequence[ScriptSetup], flags: SearchFlags, earlier: Sequence[Mapping[str, object]]
    ) -> None:
        """`earlier` has the values of `--start-from`."""
        self._setups = setups
        self._setup = setups[0]
        self._file = setups[0].file
        self._flags = flags
        self._earlier = earlier
        self._budget = flags.budget_for(self._file.method, self._setup.began)
        self._failures = FirstFailures()
        self._study: optuna.Study | None = None
        self._rates: dict[str, float] = {}

    def run(self) -> int:
        """Collective: carry the command out, and return the exit code, which is the same on all ranks."""
        if place := detect.detect(os.environ):
            start.start_group(place, True, "gloo", 1800, start.join_timeout(None), is_quiet=True)
        self._job = job = jobs.current()
        if job.size > 1:
            job.configure(None, compat.default_timeout())
        try:
            with job.call("the sweep"):
                code = self._run()
        except (SetupError, SearchRefused, OSError) as error:
            if isinstance(error, OSError) and not (isinstance(error, StorageError) or is_disk_full(error)):
                raise
            code = 2
            if job.rank == 0:
                logger.error(error.report.message if isinstance(error, RankFailure) else str(error))
            if self._study and not isinstance(error, OSError):
                self._failures.forgive(self._study)
        except (Preempted, KeyboardInterrupt):
            if self._study:
                show("\n".join(results.findings(self._study)))
                logger.warning("The command was interrupted. Run the same command to go on.")
            raise
        with job.call("the end of the sweep"):  # a launcher would end rank 0 before it has spoken
            return job.group.broadcast_object("the sweep's exit code", code)

    def _run(self) -> int:
        job = self._job
        flags = self._flags
        self._size = 1 if flags.parallel else flags.ranks_per_trial or job.size
        if job.size % self._size:
            divisors = ", ".join(str(each) for each in range(1, job.size + 1) if job.size % each == 0)
            raise SetupError(
                f"--ranks-per-trial {self._size} does not divide the job's {job.size} ranks. Use {divisors}."
            )
        with closing(Agent(job, [setup.script for setup in self._setups], flags.parallel)) as self._agent:
            prober = Prober(job, self._agent, self._size, self._budget, flags.trial_timeout)
            launch = Launch(1, prober.devices_of_first_trial()) if flags.parallel else Launch(job.size)
            for setup in self._setups:
                setup.launch = launch
                prober.learn(setup)
            self._say(self._check_scripts())
            stored_rates = [] if flags.dry_run else on_rank_0(job, self._open)
            if flags.dry_run:
                self._refuse_resuming()
            plan = self._plan(prober, flags.rate or stored_rates)
            self._say(plan.describe())
            if flags.dry_run:
                on_rank_0(job, self._show_first_commands, plan)
                return 0
            return self._search_and_conclude(plan)

    def _say(self, lines: list[str]) -> None:
        if self._job.rank == 0:
            for line in lines:
                logger.info(line)

    # Before the trials.

    def _check_scripts(self) -> list[str]:
        """Refuse what the probes rule out, and return the lines that say what they have found."""
        lines = []
        for setup in self._setups:
            findings = setup.findings
            name = setup.script.name
            lines += Source(setup.script).notes()
            if routes := [(each, f"goes to {route}") for each, route in findings.routes.items()]:
                lines.append(f"In {name}:\n{table(routes)}")
            lines += settle_metric(self._file.metric, findings.trainer, name, lambda option: f"--{option}")
            if findings.trainer.uses_vllm_server and self._size < self._job.size:
                raise SetupError(
                    f"{name} generates with a vLLM server, to which trials side by side would each send their own "
                    "weights. Run one trial at a time, or use vllm_mode='colocate'."
                )
        if self._flags.scheduler and not self._file.metric.may_be_of_validation:
            raise SetupError(
                f"--scheduler ranks trials by an evaluation, so the metric cannot be {self._file.metric.name!r}."
            )
        if (factor := self._setup.launch.ranks // self._size) > 1:
            lines.append(
                f"Each trial has the global batch of all {self._job.size} ranks, which is {factor} times that of its "
                "own. For a script that runs as one process, use --parallel in place of --nproc-per-node."
            )
        if self._size < self._job.size and environment.share_devices(self._agent.seats):
            lines.append("There are fewer devices than trials at a time, so trials share them, and their memory.")
        return list(dict.fromkeys(lines))

    def _open(self) -> list[str]:
        """On rank 0: open the study, and return the names of the rates that it has been tuning."""
        self._study = study = study_setup.open_study(self._setups, self._flags, self._job.progress)
        self._refuse_resuming()
        for name in result.FILES:
            Path(self._setup.study_dir, name).unlink(missing_ok=True)
        is_tuning = self._file.method == "tune" and best_trials(study)
        return list(StudyRecord.of(study).baseline or ()) if is_tuning else []

    def _refuse_resuming(self) -> None:
        """Raise if a script would resume, unless from the checkpoint of its own interrupted final run."""
        for setup in self._setups:
            checkpoint = setup.findings.resumes_from
            if checkpoint and not (self._study and final_run.was_begun_before(self._study, checkpoint)):
                raise refusals.resume_refusal(setup.script.name, checkpoint)

    def _plan(self, prober: Prober, rate_names: Sequence[str]) -> Plan:
        flags = self._flags
        if self._file.method not in ("tune", "compare"):
            return FilePlan(self._setup, flags, self._budget, self._earlier)
        tuners = []
        for setup in self._setups:
            facts = setup.findings.trainer
            probe = partial(prober.with_values, setup)
            begin = Start({}, steps=facts.steps, metric=self._file.metric.name)
            if self._file.method == "tune" or flags.tune:
                begin.rates = self._rates = names.rates(setup.findings, probe, setup.script.name, rate_names)
                first = next(iter(begin.rates))
                begin.usual_rate = facts.usual_rate and facts.usual_rate * begin.rates[first] / _lowest(facts.in_use)
                begin.earlier_rates = [rate for each in self._earlier if isinstance(rate := each.get(first), float)]
            if self._file.method == "tune" and self._budget.is_wide:
                begin.others, begin.names = names.others(setup.findings, probe)
            tuners.append(Tuner(begin))
        # Reinforcement learning's early scores and its loss say little of how it ends.
        may_cut = not any(setup.findings.trainer.learns_from_rewards for setup in self._setups)
        constants = [setup.file.constants for setup in self._setups]
        return TunerPlan(tuners, constants, self._file.metric, self._budget, may_cut)

    def _show_first_commands(self, plan: Plan) -> None:
        for assignment in plan.first_trials():
            show(self._setups[assignment.script].command_for(assignment.values, self._setup.study_dir))

    # The trials.

    def _search_and_conclude(self, plan: Plan) -> int:
        flags = self._flags
        study = self._study
        stops_early = bool(self._file.hyperband or flags.scheduler)
        requests = [
            ScoreRequest(self._file.metric, setup.findings.trainer.eval_batch, stops_early=stops_early)
            for setup in self._setups
        ]
        shared = Options(ranks_per_trial=self._size, catch=(Exception,), trial_timeout=flags.trial_timeout)
        experiment = Experiment(self._job, plan, self._budget, requests, shared, self._run_trial)
        keeps = flags.keep_checkpoints or ("none" if isinstance(plan, TunerPlan) else "all")
        experiment.removes_checkpoints = keeps == "none"
        options = experiment.options()
        options.scheduler = flags.scheduler
        options.keep_checkpoints = "best" if keeps == "best" else "all"
        context = SearchContext(has_table=True)
        if study:
            context.serve = lambda asking, request: continuing.note_files(study, request)  # type: ignore[arg-type]
            options.callbacks = [guards.show_failure, self._failures, self._refuse_same_weights]
            left = plan.arrange(study, options, context)
            if keeps != "none":
                most_kept = self._job.size // self._size + 1 if keeps == "best" else None
                options.callbacks = [*options.callbacks, guards.DiskCheck(left, most_kept, bool(flags.scheduler))]
        experiment.search(study, options, context)
        if not on_rank_0(self._job, self._has_worked):
            return 1
        conclusion = experiment.conclude(study, context)
        has_files = True
        if conclusion.advised:
            advised = conclusion.advised
            shape = on_rank_0(self._job, self._advise, advised)
            if self._budget.has_final_run:
                runner = final_run.FinalRunner(self._job, self._agent, self._setup, self._budget)
                has_files = runner.run(study, advised.values, replace(requests[0], shape=shape), advised.length)
        return on_rank_0(self._job, self._report, plan, conclusion, has_files)

    def _run_trial(self, active: ActiveTrial, assignment: Assignment, request: ScoreRequest) -> Score:
        setup = self._setups[assignment.script]
        group = active.job.group
        name = active.folder(setup.study_dir, assignment.folder or f"run-{active.trial.number}", records_root=True)
        folder = os.path.join(setup.study_dir, name)
        if active.is_leader:
            active.trial.note(command=setup.command_for(assignment.values, folder))
        active.stale.make_room()
        kind = TrialRun(active.order, request, self._size < self._job.size, may_widen=not self._flags.parallel)
        task = setup.task(kind, assignment.values, folder, group.size)
        ended = self._agent.run(task, group.members, active.trial.client, self._budget.seconds_left)
        active.progress = ended.progress
        active.metrics = ended.metrics or None
        if ended.report:
            raise ended.report.as_exception()
        if ended.end == "preempted":
            raise Preempted
        if active.is_leader:
            active.trial.client.call(ended.files)
        if ended.score is None:
            active.has_paused = ended.end == "paused"
            raise Paused if active.has_paused else PrunedTogether
        return ended.score

    def _refuse_same_weights(self, study: optuna.Study, ended: FrozenTrial | None) -> None:
        if self._file.method != "compare":  # there, the same weights are an answer
            choices = {name: each.size for name, each in self._file.parameters.items() if isinstance(each, Choices)}
            effects.refuse_same_weights(choices, study, ended)

    def _has_worked(self) -> bool:
        """On rank 0: tell whether any trial has, and say so if this command's first trials have all failed."""
        study = self._study
        failures = self._failures
        assert study is not None
        self._refuse_same_weights(study, None)
        if self._file.searched and (failures.has_stopped or (failures.trials and not best_trials(study))):
            failures.forgive(study)
            also = "" if continuing.has_only_false_starts(study) else " If you change a list, also pass --study-name."
            logger.error(
                f"The sweep has stopped, because this command's first {len(failures.trials)} trial(s) all failed. They "
                f"do not count toward run_cap or the grid. Correct the error above, and run the command again.{also}"
            )
            show("\n".join(results.findings(study)))
            return False
        return True

    # After the trials.

    def _command_of(self, side: Side) -> str:
        """Return the command with a side's values, and write the file that `${args_json_file}` needs."""
        setup = self._setups[side.script]
        folder = os.path.join(setup.study_dir, f"values-{side.name}")
        setup.file.command.write_json(side.values, os.path.join(folder, "values.json"))
        return setup.command_for(side.values, folder)

    def _advise(self, advised: Side) -> Shape:
        """On rank 0: record the advice, and return what is known of the script with these values."""
        study = self._study
        assert study is not None
        advice = {
            "best": [trial.number for trial in best_trials(study)],
            "trial": advised.trial.number if advised.trial else None,
            "command": self._command_of(advised),
            "digest": final_run.digest_of(self._setups[advised.script], advised.values),
        }
        StudyRecord.update(study, advice=advice)
        return Shape(**ScoringRecord.of(study).shapes.get(shape_key(Assignment(advised.values)), {}))

    def _report(self, plan: Plan, conclusion: Conclusion, has_files: bool) -> int:
        """On rank 0: print and write the result, and return the exit code."""
        study = self._study
        assert study is not None
        folder = Path(self._setup.study_dir)
        found = conclusion.as_result(study, self._file.metric, self._command_of)
        found.remarks += plan.remarks(study) if conclusion.advised else []
        lines = results.findings(study) if best_trials(study) or conclusion.verdict else []
        if advised := conclusion.advised:
            setup = self._setups[advised.script]
            places = setup.findings.places
            plain = {name: name.removeprefix("TrainingArguments.") for name in found.values}
            found.places = {name: places[plain[name]] for name in found.values if plain[name] in places}
            lines += [
                printable(f"To keep {name}={found.values[name]}, write it at {at}.")
                for name, at in found.places.items()
            ]
        found.write(folder)
        lines += [*found.remarks, f"The result is in {shown_path(folder / result.FILES[1])}."]
        if advised and self._file.method == "tune":
            (folder / further.FILE).write_text(further.sweep_file(self._setup, self._rates, advised.values), "utf-8")
            words = ["hf-ddp", "sweep", *self._flags.side_by_side(), str(shown_path(folder / further.FILE))]
            lines.append(f"To search further: {for_shell(words)}")
        show("\n".join(lines))
        if conclusion.problem or not has_files:
            return 1
        allowed = {"better": ["better"], "not-worse": ["better", "no_difference"]}.get(self._flags.expect or "")
        return UNEXPECTED_EXIT_CODE if allowed and found.verdict and found.verdict.outcome not in allowed else 0


def _lowest(in_use: Mapping[str, Sequence[float | str]]) -> float:
    """Return the lowest of the optimizer's rates, which is that of the pretrained layers."""
    return min((float(rate) for rate in in_use["learning_rate"] if rate), default=math.inf)


def show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a pipe on Windows cannot take every character
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
