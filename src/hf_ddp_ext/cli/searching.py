"""What `sweep`, `tune` and `compare` share: their flags, and starting their agents."""

import dataclasses
import os
import time
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from hf_ddp_ext import masking
from hf_ddp_ext.cli.ranks import CommandLine
from hf_ddp_ext.environments import detect
from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.sweep.search_flags import SearchFlags
from hf_ddp_ext.search.study.directory import JOURNAL, STUDIES
from hf_ddp_ext.tuner.budget import FEWEST_TRAININGS, seconds_in

if TYPE_CHECKING:
    from hf_ddp_ext.runner.sweep_file.file import SweepFile

COMMON_HELP = f"""\
  --set NAME=VALUE         give every run this value, as `hf-ddp run` does
  --parallel N             run N trials side by side, each as `python SCRIPT` with its share of the devices
  --ranks-per-trial N      with --nproc-per-node, run several trials at a time, each on N ranks
  --config-file FILE       apply a config file of accelerate's, as for FSDP or DeepSpeed
  --timeout TIME           have ended by then, such as 8h, 90m or 45s
  --trial-timeout TIME     end a trial that runs for longer
  --keep-checkpoints WHICH all, best or none of the trials' checkpoints (default: all for sweep, else none)
  --study-dir FOLDER       where the study, its trials and its result go (default: {STUDIES}/NAME)
  --storage PLACE          a journal file or a database URL, for the study alone
  --study-name NAME        begin another study in the same storage
  --allow-changes          go on with the study although the script, its data or its fixed flags have changed
  --dry-run                show the plan and the first commands, and train nothing

The same command goes on with the same study.
"""
SCORE_HELP = """\
  --metric NAME            default: the script's metric_for_best_model, or else eval_loss; FILE:KEY reads a JSON file
  --goal GOAL              minimize or maximize (default: by the metric)
  --rate NAME              the name that sets the learning rate, if that is not found; it may be given several times
  --seeds N                the most fresh seeds for each side of the verdict (default: 3)
"""
_ALSO_FOR_AGENTS = ("set", "start_from", "metric", "goal", "study_dir")


def at_least(lowest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise ArgumentTypeError(f"must be a whole number, {lowest} or more, and not {text!r}")
        return int(text)

    return whole_number


def _seconds(text: str) -> float:
    try:
        return seconds_in(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def add_common_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--storage")
    parser.add_argument("--study-dir", "--study_dir")
    parser.add_argument("--study-name", "--study_name")
    parser.add_argument("--parallel", type=at_least(1))
    parser.add_argument("--ranks-per-trial", "--ranks_per_trial", type=at_least(1))
    parser.add_argument("--timeout", type=_seconds)
    parser.add_argument("--trial-timeout", "--trial_timeout", type=_seconds)
    parser.add_argument("--keep-checkpoints", "--keep_checkpoints", choices=["all", "best", "none"])
    parser.add_argument("--seeds", type=at_least(1))
    parser.add_argument("--allow-changes", "--allow_changes", action="store_true")
    parser.add_argument("--dry-run", "--dry_run", action="store_true")


def add_search_flags(parser: ArgumentParser) -> None:
    """Add those that only `sweep` and `tune` have."""
    parser.add_argument("--no-final-run", "--no_final_run", action="store_true")
    parser.add_argument("--start-from", "--start_from")
    parser.add_argument("--seed", type=at_least(0))


def add_score_flags(parser: ArgumentParser) -> None:
    """Add those that only `tune` and `compare` have."""
    parser.add_argument("--budget", type=at_least(FEWEST_TRAININGS))
    parser.add_argument("--metric")
    parser.add_argument("--goal", type=str.lower, choices=["minimize", "maximize"])
    parser.add_argument("--rate", action="append")


def fix_values(file: "SweepFile", values: Mapping[str, Value]) -> None:
    """Give all runs of a file's script the values of `--set`."""
    from hf_ddp_ext.runner.sweep_file.parameters import constant

    for name, value in values.items():
        if name in file.searched:
            raise SetupError(f"--set {name} fixes a value that the sweep file searches. Leave out one.")
        file.parameters[name] = constant(value)
    masking.remember_command(file.command.arguments)
    masking.remember(file.constants)


def start(line: CommandLine, scripts: Sequence[tuple[Script, "SweepFile"]], name: str) -> int:
    """Start the agents, or be one. `name` is that of the study's folder."""
    began = time.time()
    line = _with_parallel_agents(line)
    earlier = _earlier_settings(place) if (place := getattr(line.flags, "start_from", None)) else []
    names = [each.name for each in dataclasses.fields(SearchFlags) if hasattr(line.flags, each.name)]
    if line.starts_ranks:
        return line.start_ranks(line.own_words([*names, *(each for each in _ALSO_FOR_AGENTS if each in line.flags)]))
    line.become_rank()
    from hf_ddp_ext.runner.sweep.script_command import ScriptCommand
    from hf_ddp_ext.runner.sweep.script_setup import ScriptSetup

    folder = os.path.realpath(os.path.expanduser(line.flags.study_dir or os.path.join(STUDIES, name)))
    storage = os.path.expanduser(line.flags.storage or os.path.join(folder, JOURNAL))
    setups = [ScriptSetup(script, file, folder, began, storage) for script, file in scripts]
    return ScriptCommand(setups, SearchFlags(**{each: getattr(line.flags, each) for each in names}), earlier).run()


def _with_parallel_agents(line: CommandLine) -> CommandLine:
    """`--parallel N` needs N agents on this host, and no other ranks."""
    count = line.flags.parallel
    if not count:
        return line
    place = detect.detect(os.environ)
    if line.starts_ranks or line.flags.ranks_per_trial or (place and place.size != count):
        raise SetupError(
            "--parallel runs each trial as one process, so leave out the launcher, --nproc-per-node and "
            "--ranks-per-trial. For trials of several ranks, leave out --parallel."
        )
    if place is None and count > 1:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // count)))  # the launcher would make it 1
    return line.on_ranks(count)


def _earlier_settings(place: str) -> list[Mapping[str, object]]:
    from hf_ddp_ext.cli.study import opening
    from hf_ddp_ext.cli.study.usage import UsageError
    from hf_ddp_ext.runner.sweep.study_setup import best_settings_of

    location, _, name = place.rpartition("#") if "#" in place and not os.path.exists(place) else (place, "", "")
    try:
        with opening.existing_study(location, name or None, writing=False) as study:
            return [*best_settings_of(study)]
    except UsageError as error:
        raise SetupError(f"--start-from: {str(error).replace('--study-name', 'STORAGE#NAME')}") from None


def name_of(script: Script) -> str:
    return script.name.rpartition(".")[2] if script.is_module else os.path.splitext(os.path.basename(script.name))[0]
