"""How one script is run, and the probe that finds that out."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from hf_ddp_ext import masking
from hf_ddp_ext.errors import Preempted, SetupError
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.runner import accelerate_config
from hf_ddp_ext.runner.agent import environment
from hf_ddp_ext.runner.agent.supervisor import Agent
from hf_ddp_ext.runner.script import flags, routes
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.script.source import Source
from hf_ddp_ext.runner.sweep_file.command import for_shell
from hf_ddp_ext.runner.sweep_file.file import SweepFile
from hf_ddp_ext.runner.sweep_file.parameters import Choices
from hf_ddp_ext.runner.task import ChildResult, ChildTask, FileUse, FinalRun, Findings, ProbeRun, TrialRun
from hf_ddp_ext.search.on_each_rank import cut
from hf_ddp_ext.tuner.budget import Budget

_MOST_VALUES_CHECKED = 50
_WORLD_SIZE = re.compile(r"world_size|num_processes|device_count|n_gpu", re.IGNORECASE)


@dataclass
class Launch:
    """How the script would be started by itself. It is the same on all agents."""

    ranks: int = 1
    devices: dict[str, str] = field(default_factory=dict)
    """With `--parallel`, the variables that give it one trial's share of the devices."""

    def words(self) -> list[str]:
        """Return the command that stands for `python`, up to its `--set` flags."""
        if outer := accelerate_config.outer_launcher():
            return [*outer, "-m", "hf_ddp_ext", "run"]
        return ["hf-ddp", "run", *self.flags()]

    def flags(self) -> list[str]:
        config_file = accelerate_config.applied_file()
        is_on_one_host = self.ranks > 1 and os.environ.get("LOCAL_WORLD_SIZE") == str(self.ranks)
        words = ["--config-file", config_file] if config_file else []
        return [*words, *(["--nproc-per-node", str(self.ranks)] if is_on_one_host else [])]


@dataclass
class ScriptSetup:
    """One script with its fixed arguments, and what the probe has learnt of it. It is the same on all agents."""

    script: Script
    file: SweepFile
    study_dir: str = ""
    began: float = 0.0
    storage: str = ""
    launch: Launch = field(default_factory=Launch)
    findings: Findings = field(default_factory=Findings)
    files: FileUse | None = None
    probed_with: dict[str, Value] = field(default_factory=dict)
    """The values that the probe did not withhold."""
    scales_itself: bool = False
    """The script works out its accumulation from the number of ranks, so we must not raise it too."""
    needs_launcher: bool = field(default_factory=accelerate_config.shards)

    def task(
        self, kind: ProbeRun | TrialRun | FinalRun, values: Mapping[str, Value], folder: str, size: int
    ) -> ChildTask:
        """Return a run on `size` ranks that has `folder` for its own."""
        command = self.file.command
        json_file = os.path.join(folder, "values.json")
        command.write_json(values, json_file)
        arguments = command.words(values, json_file)
        task = ChildTask(self.script, arguments, dict(values), kind, folder, self.study_dir, self.began, self.storage)
        task.given = list(command.given(values))
        if isinstance(kind, TrialRun) and kind.is_side_by_side and self.findings.has_output_flag:
            task.output_dir = os.path.join(folder, "trainer-0")
        task.stands_in_for = 1 if self.scales_itself else self.launch.ranks // size
        task.hub_answers = self.findings.hub_answers
        task.needs_launcher = self.needs_launcher
        task.variables = {name: value for name, value in command.launch.variables.items() if "VISIBLE_DEV" not in name}
        return task

    def command_for(self, values: Mapping[str, Value], folder: str) -> str:
        """Return the command that trains with these values, without secrets. `folder` is their run's."""
        command = self.file.command
        variables = command.launch.variables | self.launch.devices
        words = [*(["env", *map("=".join, variables.items())] if variables else []), *self.launch.words()]
        for name in [name for name in values if name not in command.given(values)]:
            words += ["--set", flags.for_set(name, values[name])]
        words += [*self.script.words, *command.words(values, os.path.join(folder, "values.json"))]
        return for_shell(masking.mask_command(words))


class Prober:
    """Runs a script up to its first `train()`, on as many ranks as a trial has. Its methods are collective."""

    def __init__(self, job: Job, agent: Agent, size: int, budget: Budget, trial_timeout: float | None) -> None:
        self._job = job
        self._agent = agent
        self._size = size
        self._budget = budget
        self._trial_timeout = trial_timeout

    def devices_of_first_trial(self) -> dict[str, str]:
        return environment.devices_for(self._agent.seats[:1], 0)

    def learn(self, setup: ScriptSetup) -> None:
        """Fill in the setup. Raise SetupError if the script does not get as far as `train()`."""
        result = self._probe_until_it_works(setup)
        assert result.findings is not None
        setup.findings = result.findings
        setup.files = result.files
        if self._size < setup.launch.ranks and any(map(_WORLD_SIZE.search, Source(setup.script).words())):
            values, withheld = next(_attempts(setup.file))
            whole = self._run(setup, ProbeRun(withheld), values, setup.launch.ranks).findings
            if whole is not None:
                _compare_with_whole_job(setup, whole, setup.launch.ranks // self._size)
        for own in setup.findings.own.values():  # what is given to every run counts as the script's own
            own.update({name: value for name, value in setup.file.constants.items() if name in own})

    def with_values(self, setup: ScriptSetup, values: Mapping[str, Value]) -> Findings | None:
        """Return what the script makes of other values, or None if it fails with them."""
        return self._run(setup, ProbeRun(), setup.file.constants | dict(values), self._size).findings

    def _probe_until_it_works(self, setup: ScriptSetup) -> ChildResult:
        attempts = [(*attempt, setup.needs_launcher) for attempt in _attempts(setup.file)]
        if self._size == 1 < setup.launch.ranks and not setup.needs_launcher:  # it may read RANK, or start a group
            attempts += [(values, withheld, True) for values, withheld, _ in attempts]
        first = None
        for values, withheld, setup.needs_launcher in attempts:
            result = self._run(setup, ProbeRun(withheld, list(_samples(setup.file))), values, self._size)
            if result.report is None:
                setup.probed_with = {name: value for name, value in values.items() if name not in withheld}
                return result
            if result.report.verdict == "raise":
                raise SetupError(result.report.cause)
            first = first or result.report
        assert first is not None
        tail = "\n".join(first.traceback.splitlines()[-20:])
        raise SetupError(f"{tail}\n{setup.script.name} does not get as far as train(). {first.cause}")

    def _run(self, setup: ScriptSetup, probe: ProbeRun, values: Mapping[str, Value], size: int) -> ChildResult:
        """Run one probe, in the last group: a script that chooses a device by itself tends to take the first one's."""
        members = cut([seat.host for seat in self._agent.seats], size)[-1]
        limit = min(self._trial_timeout or self._budget.seconds_left, self._budget.seconds_left)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            result = self._agent.run(setup.task(probe, values, os.path.realpath(folder), size), members, limit=limit)
        if result.end == "preempted":
            raise Preempted
        return result


def _attempts(file: SweepFile) -> Iterator[tuple[dict[str, Value], list[str]]]:
    """Yield values, and the names that are withheld. The script's own numbers are the likeliest to work."""
    samples = list(islice(_samples(file), 2))
    numbers = [name for name in file.searched if not isinstance(samples[0][name], str)]
    if numbers or not file.searched:
        yield samples[0], numbers
    if file.searched:
        yield from ((values, []) for values in samples)


def _samples(file: SweepFile) -> Iterator[dict[str, Value]]:
    """Yield sets of values that together hold each listed value, and both ends of each range."""
    columns: dict[str, list[Value]] = {
        name: list(each.values.values()) if isinstance(each, Choices) else [each.low, each.high]
        for name, each in file.parameters.items()
    }
    for row in range(min(max(map(len, columns.values()), default=1), _MOST_VALUES_CHECKED)):
        yield {name: column[row % len(column)] for name, column in columns.items()}


def _compare_with_whole_job(setup: ScriptSetup, whole: Findings, factor: int) -> None:
    setup.scales_itself = setup.findings.trainer.global_batch == whole.trainer.global_batch * factor
    if setup.scales_itself:
        setup.findings.trainer = whole.trainer
    for name in ("learning_rate", "max_steps"):
        if whole.own[routes.FIELD].get(name) != setup.findings.own[routes.FIELD].get(name):
            raise SetupError(
                f"{setup.script.name} works out {name} from the number of ranks, so a trial on some of them would "
                "not be a run on all. Leave out --ranks-per-trial."
            )
