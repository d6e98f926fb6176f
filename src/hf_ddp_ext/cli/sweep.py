"""`hf-ddp sweep`: a search over the values of an unedited script."""

import os
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from hf_ddp_ext import masking
from hf_ddp_ext.cli.ranks import CommandLine
from hf_ddp_ext.environments import detect
from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import logger
from hf_ddp_ext.runner.script.program import Script

if TYPE_CHECKING:
    from hf_ddp_ext.runner.sweep.search import Sweep
    from hf_ddp_ext.runner.sweep_file.file import SweepFile

COMMON_HELP = """\
  --set NAME=VALUE         give every trial this value, as `hf-ddp run` does
  --ranks-per-trial N      run several trials at a time, each on N ranks (default: all ranks)
  --trial-timeout SECONDS  end a trial that runs for longer
  --keep-checkpoints best  remove the checkpoints of trials that have lost
  --start-from STORAGE     try the best few settings of an earlier study first
  --storage PLACE          a journal file or a database URL (default: study.log in the script's --output_dir)
  --study-name NAME        begin another study in the same storage
  --allow-changes          go on with the study although the script, its data or its fixed flags have changed
  --dry-run                show each name's route and the first commands, and train nothing

The same command goes on with the same study.
"""
_HELP = f"""\
usage: hf-ddp sweep [FLAGS] SWEEP.yaml [SCRIPT] [ARGS ...]
       hf-ddp sweep [FLAGS] SWEEP.yaml -m MODULE [ARGS ...]

Runs a Trainer script once for each trial, as a job of its own, and leaves the winner's files. SWEEP.yaml has the
format of Weights & Biases sweeps, and its `program` may stand for SCRIPT:

  method: bayes
  metric: {{name: eval/loss, goal: minimize}}
  run_cap: 20
  parameters:
    learning_rate: {{distribution: log_uniform_values, min: 1e-5, max: 1e-3}}
    LoraConfig.r: {{values: [8, 16, 32]}}

FLAGS are those of `hf-ddp launch`, such as --nproc-per-node N, and:

  --count N                the most trials that this command runs (run_cap limits the whole study)
  --scheduler halving      pause trials early, and train only the best to their end
  --seed N                 draw the same values each time
  --seeds N                end with a verdict on the winner, from up to N fresh seeds
{COMMON_HELP}"""
COMMON = ("storage", "study_name", "ranks_per_trial", "allow_changes", "trial_timeout", "dry_run", "seed", "seeds")
_OWN = (*COMMON, "scheduler", "count")
_PASSED_ON = ("set", "start_from", "keep_checkpoints")


def main(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        print(_HELP, end="")
        return 0 if words else 2
    try:
        line = CommandLine.parse("sweep", words, _add_flags)
        script, file = _read(line)
        if script is None:
            return _check_file_alone(file, line.flags.seed)
        ranks = file.command.launch.ranks
        if ranks not in (None, "1") and not line.starts_ranks and detect.detect(os.environ) is None:
            line = CommandLine.parse("sweep", [f"--nproc-per-node={ranks}", *words], _add_flags)
        if devices := file.command.launch.variables.get("CUDA_VISIBLE_DEVICES"):
            os.environ["CUDA_VISIBLE_DEVICES"] = devices
        return start(line, _OWN, script, file, _sweep)
    except SetupError as error:
        logger.error(str(error))
        return 2


def _sweep() -> "type[Sweep]":
    from hf_ddp_ext.runner.sweep.search import Sweep

    return Sweep


def start(
    line: CommandLine,
    names: tuple[str, ...],
    script: Script,
    file: "SweepFile",
    kind: Callable[[], "type[Sweep]"],
    more: tuple[str, ...] = (),
) -> int:
    """Start the agents, or be one. `names` are the fields of `Flags`, and `more` other flags that the agents need."""
    from hf_ddp_ext.runner.sweep_file.file import is_constant
    from hf_ddp_ext.runner.sweep_file.parameters import constant

    for name, value in line.values().items():
        if name in file.searched:
            raise SetupError(f"--set {name} fixes a value that the sweep file searches. Leave out one.")
        file.parameters[name] = constant(value)
    masking.remember_command(file.command.arguments)
    masking.remember({name: each.at(0) for name, each in file.parameters.items() if is_constant(each)})
    earlier = _earlier_settings(line.flags.start_from) if line.flags.start_from else []
    if line.starts_ranks:
        return line.start_ranks(line.own_words([*names, *_PASSED_ON, *more]))
    line.become_rank()
    from hf_ddp_ext.runner.sweep.opening import Flags

    flags = Flags(**{name: getattr(line.flags, name) for name in names}, keep_checkpoints=line.flags.keep_checkpoints)
    return kind()(script, file, flags, earlier).run()


def _earlier_settings(place: str) -> list[Mapping[str, object]]:
    from hf_ddp_ext.cli.study import opening
    from hf_ddp_ext.cli.study.errors import UsageError
    from hf_ddp_ext.runner.sweep.opening import best_settings_of

    location, _, name = place.rpartition("#") if "#" in place and not os.path.exists(place) else (place, "", "")
    try:
        with opening.existing_study(location, name or None, writing=False) as study:
            return [*best_settings_of(study)]
    except UsageError as error:
        raise SetupError(f"--start-from: {str(error).replace('--study-name', 'STORAGE#NAME')}") from None


def at_least(lowest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise ArgumentTypeError(f"must be a whole number, {lowest} or more, and not {text!r}")
        return int(text)

    return whole_number


def _seconds(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ArgumentTypeError(f"must be a number of seconds above 0, and not {text!r}")
    return float(text)


def add_common_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--storage")
    parser.add_argument("--study-name", "--study_name")
    parser.add_argument("--start-from", "--start_from")
    parser.add_argument("--ranks-per-trial", "--ranks_per_trial", type=at_least(1))
    parser.add_argument("--trial-timeout", "--trial_timeout", type=_seconds)
    parser.add_argument("--keep-checkpoints", "--keep_checkpoints", choices=["all", "best"], default="all")
    parser.add_argument("--seed", type=at_least(0))
    parser.add_argument("--seeds", type=at_least(2))
    parser.add_argument("--allow-changes", "--allow_changes", action="store_true")
    parser.add_argument("--dry-run", "--dry_run", action="store_true")


def _add_flags(parser: ArgumentParser) -> None:
    add_common_flags(parser)
    parser.add_argument("--scheduler", choices=["halving"])
    parser.add_argument("--count", type=at_least(1))


def _read(line: CommandLine) -> "tuple[Script | None, SweepFile]":
    """Return the script and the file, whose command has the command line's ARGS after its own.

    The script is None for a dry run of a file whose program is absent.
    """
    from hf_ddp_ext.runner.sweep_file.file import read

    if not line.rest:
        raise SetupError("Name a sweep file after the flags: hf-ddp sweep [FLAGS] SWEEP.yaml [SCRIPT] [ARGS ...]")
    file = read(Path(line.rest[0]))
    rest = line.rest[1:]
    script = file.command.script
    is_module = line.flags.module
    if rest[:1] in (["-m"], ["--module"]):
        is_module, rest = True, rest[1:]
    if is_named := bool(rest) and not rest[0].startswith("-"):
        script, rest = Script(rest[0], is_module), rest[1:]
    file.command.arguments += rest
    if line.flags.scheduler and file.hyperband:
        raise SetupError(f"--scheduler and early_terminate in {line.rest[0]} both stop trials early. Leave out one.")
    if line.flags.scheduler and file.metric.is_from_training:
        raise SetupError(f"--scheduler ranks trials by an evaluation, so the metric cannot be {file.metric.name!r}.")
    if line.flags.dry_run and not is_named and (script is None or script.path is None):
        return None, file
    if script is None:
        raise SetupError(
            f"Name the script right after {line.rest[0]}, or as `program` in it. Flags of hf-ddp go before the file."
        )
    script.check()
    return script, file


def _check_file_alone(file: "SweepFile", seed: int | None) -> int:
    from hf_ddp_ext.runner.sweep.search import show
    from hf_ddp_ext.runner.sweep.setting import Setting
    from hf_ddp_ext.runner.sweep_file import sampling

    setting = Setting(file.command.script or Script("SCRIPT"), file, 1)
    show(f"The file is in order. Its program, {setting.script.name}, is not here, so only the file has been checked.")
    for values in sampling.first_values(file, seed):
        show(setting.command_for(values, ""))
    return 0
