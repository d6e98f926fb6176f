"""Everything about how a sweep's script is run, and the probe that finds it out."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from hf_ddp_ext import masking
from hf_ddp_ext.errors import Preempted, SetupError
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.runner.agent.supervisor import Agent
from hf_ddp_ext.runner.script import flags, routes
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.script.program import SETTINGS_FILES, Script
from hf_ddp_ext.runner.script.source import Source
from hf_ddp_ext.runner.sweep_file.command import for_shell
from hf_ddp_ext.runner.sweep_file.file import SweepFile
from hf_ddp_ext.runner.sweep_file.parameters import Choices
from hf_ddp_ext.runner.task import Final, Findings, Probe, Result, Task, Trial
from hf_ddp_ext.search.run import cut

DEFAULT_OUTPUT_DIR = "trainer_output"  # Trainer's own
_MOST_VALUES_CHECKED = 50
_WORLD_SIZE = re.compile(r"world_size|num_processes|device_count|n_gpu", re.IGNORECASE)


@dataclass
class Setting:
    """It is the same on all agents."""

    script: Script
    file: SweepFile
    ranks: int
    """Those of the whole job."""
    output_word: str | None = None
    """The flag by which the command names the script's output folder, if it does."""
    given_root: str | None = None
    findings: Findings = field(default_factory=Findings)
    root: str = ""
    """The folder that holds the trials' folders."""
    scales_itself: bool = False
    """The script works out its accumulation from the number of ranks, so we must not raise it too."""

    def __post_init__(self) -> None:
        command = self.file.command
        for name in ("output_dir", "output-dir"):
            in_file = self.file.parameters.pop(name, None)
            if given := command.take_flag(command.dashes + name):
                self.output_word = command.dashes + name
            if given or isinstance(in_file, Choices):
                self.given_root = given or str(in_file.at(0))  # type: ignore[union-attr]

    @property
    def takes_output_dir(self) -> bool:
        return self.output_word is not None or self.findings.output_flag is not None

    @property
    def study_folder(self) -> str:
        return os.path.expanduser(self.given_root or self.findings.output_flag or DEFAULT_OUTPUT_DIR)  # as Trainer does

    def task(
        self, kind: Probe | Trial | Final, values: Mapping[str, Value], folder: str, output_dir: str, size: int
    ) -> Task:
        """Return a run on `size` ranks that keeps its log in `folder`."""
        command = self.file.command
        json_file = os.path.join(folder, "values.json")
        command.write_json(values, json_file)
        arguments = [*command.words(values, json_file), *self._output_words(output_dir)]
        log = os.path.join(folder, "output.final.log" if isinstance(kind, Final) else "output.log")
        task = Task(self.script, arguments, dict(values), kind, log, list(command.given(values)))
        task.output_dir = output_dir if self.takes_output_dir or isinstance(kind, Probe) else None
        task.stands_in_for = 1 if self.scales_itself else self.ranks // size
        task.variables = {
            name: value for name, value in command.launch.variables.items() if name != "CUDA_VISIBLE_DEVICES"
        }
        return task

    def _output_words(self, folder: str) -> list[str]:
        return [f"{self.output_word}={folder}"] if self.output_word else []

    def command_for(self, values: Mapping[str, Value], folder: str) -> str:
        """Return the command that trains with these values, without secrets. `folder` is their trial's."""
        command = self.file.command
        on_one_host = self.ranks > 1 and os.environ.get("LOCAL_WORLD_SIZE") == str(self.ranks)
        words = ["env", *map("=".join, command.launch.variables.items())] if command.launch.variables else []
        words += ["hf-ddp", "run", *(["--nproc-per-node", str(self.ranks)] if on_one_host else [])]
        for name in [name for name in values if name not in command.given(values)]:
            words += ["--set", flags.for_set(name, values[name])]
        again = os.path.join(self.study_folder, "best")
        words += (
            ["--set", flags.for_set(routes.OUTPUT, again)] if not self.output_word and self.takes_output_dir else []
        )
        words += [*self.script.words, *command.words(values, os.path.join(folder, "values.json"))]
        return for_shell(masking.mask_command([*words, *self._output_words(again)]))

    def groups(self, agent: Agent, size: int) -> list[list[int]]:
        return cut([seat.host for seat in agent.seats], size)

    def probe(self, job: Job, agent: Agent, source: Source, size: int, limit: float | None) -> Result:
        """Collective: run the script up to its first `train()`, on `size` ranks. Raise SetupError if that fails."""
        result = self._probe_until_it_works(job, agent, size, limit)
        assert result.findings is not None
        self.findings = result.findings
        self.root = os.path.abspath(self.study_folder if self.takes_output_dir else result.findings.output_dir)
        if size < job.size and any(map(_WORLD_SIZE.search, source.words())):
            whole = self._probe_once(job, agent, job.size, next(self._attempts()), limit).findings
            if whole is not None:
                self._compare_with_whole_job(whole, job.size // size)
        return result

    def _attempts(self) -> Iterator[tuple[dict[str, Value], list[str]]]:
        """Yield values, and the names that are withheld. The script's own numbers are the likeliest to work."""
        samples = list(islice(self._samples(), 2))
        numbers = [name for name in self.file.searched if not isinstance(samples[0][name], str)]
        if numbers or not self.file.searched:
            yield samples[0], numbers
        yield from ((values, []) for values in samples if self.file.searched)

    def _probe_until_it_works(self, job: Job, agent: Agent, size: int, limit: float | None) -> Result:
        first = None
        for attempt in self._attempts():
            result = self._probe_once(job, agent, size, attempt, limit)
            if result.report is None:
                return result
            if result.report.verdict == "raise" or result.report.remedy.startswith(self.script.name):
                raise SetupError(
                    self._with_hint(result.report.cause if result.report.verdict == "raise" else result.report.remedy)
                )
            first = first or result.report
        assert first is not None
        tail = "\n".join(first.traceback.splitlines()[-20:])
        raise SetupError(self._with_hint(f"{tail}\n{self.script.name} does not get as far as train(). {first.cause}"))

    def _probe_once(
        self, job: Job, agent: Agent, size: int, attempt: tuple[dict[str, Value], list[str]], limit: float | None
    ) -> Result:
        values, withheld = attempt
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as own:
            folder = job.group.broadcast_object("the probe's folder", own)
            task = self.task(Probe(withheld, list(self._samples())), values, folder, os.path.join(folder, "out"), size)
            result = agent.run(task, self.groups(agent, size)[0], limit=limit)
        if result.end == "preempted":
            raise Preempted
        return result

    def _compare_with_whole_job(self, whole: Findings, factor: int) -> None:
        self.scales_itself = self.findings.global_batch == whole.global_batch * factor
        for name in ("learning_rate", "max_steps"):
            if whole.own[routes.FIELD].get(name) != self.findings.own[routes.FIELD].get(name):
                raise SetupError(
                    f"{self.script.name} works out {name} from the number of ranks, so a trial on some of them would "
                    "not be a run on all. Leave out --ranks-per-trial."
                )

    def _samples(self) -> Iterator[dict[str, Value]]:
        """Yield sets of values that together hold each listed value, and both ends of each range."""
        columns: dict[str, list[Value]] = {
            name: list(each.values.values()) if isinstance(each, Choices) else [each.low, each.high]
            for name, each in self.file.parameters.items()
        }
        for row in range(min(max(map(len, columns.values()), default=1), _MOST_VALUES_CHECKED)):
            yield {name: column[row % len(column)] for name, column in columns.items()}

    def _with_hint(self, problem: str) -> str:
        """`parse_json_file` is often used only if the file is the sole argument."""
        arguments = self.file.command.arguments
        if len(arguments) == 1 and Path(arguments[0]).suffix.lower() in SETTINGS_FILES and self.output_word:
            return (
                f"{problem} It may read {arguments[0]} only if that is the sole argument: leave out {self.output_word}."
            )
        return problem
