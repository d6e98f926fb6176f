"""`hf-ddp sweep`: a search over the flags of an unedited script."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import TYPE_CHECKING

from hf_ddp_ext import masking
from hf_ddp_ext.cli.ranks import CommandLine
from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import logger
from hf_ddp_ext.scripts.run.script import Script

if TYPE_CHECKING:
    from hf_ddp_ext.scripts.sweep.file import SweepFile

_HELP = """\
usage: hf-ddp sweep [FLAGS] SWEEP.yaml [SCRIPT] [ARGS ...]
       hf-ddp sweep [FLAGS] SWEEP.yaml -m MODULE [ARGS ...]

Runs a Trainer script once for each trial, in the same processes, with the trial's values as flags after ARGS.
SWEEP.yaml has the format of Weights & Biases sweeps, and its `program` may stand for SCRIPT:

  method: bayes
  metric: {name: eval/loss, goal: minimize}
  run_cap: 20
  parameters:
    learning_rate: {distribution: log_uniform_values, min: 1e-5, max: 1e-3}
    per_device_train_batch_size: {values: [8, 16, 32]}

FLAGS are those of `hf-ddp run`, such as --nproc-per-node N, and:

  --count N            the most trials that this command runs (run_cap limits the whole study)
  --ranks-per-trial N  run several trials at a time, each on N ranks (default: all ranks)
  --scheduler halving  pause trials early, and train only the best to their end
  --storage PLACE      a journal file or a database URL (default: study.log in the script's --output_dir)
  --study-name NAME    default: the file's `name`, or else its file name without the ending
  --allow-changes      go on with the study although the script's fixed flags have changed

The same command goes on with the same study.
"""
_OWN = ("storage", "study_name", "ranks_per_trial", "scheduler", "count")


def main(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        print(_HELP, end="")
        return 0 if words else 2
    try:
        line = CommandLine.parse("sweep", words, _add_flags)
        script, file = _read(line)
        own = {name: getattr(line.flags, name) for name in _OWN}
        if line.starts_ranks:
            passed_on = [f"--{name}={value}" for name, value in own.items() if value is not None]
            passed_on += ["--allow-changes"] * line.flags.allow_changes
            return line.start_ranks([*passed_on, *["-m"] * line.flags.module, *line.rest])
        line.become_rank()
    except SetupError as error:
        logger.error(str(error))
        return 2
    from hf_ddp_ext.scripts.sweep.search import Flags, Sweep

    return Sweep(script, file, Flags(**own, allow_changes=line.flags.allow_changes)).run()


def _add_flags(parser: ArgumentParser) -> None:
    def positive(text: str) -> int:
        if not text.isdecimal() or int(text) == 0:
            raise ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
        return int(text)

    parser.add_argument("--storage")
    parser.add_argument("--study-name", "--study_name")
    parser.add_argument("--ranks-per-trial", "--ranks_per_trial", type=positive)
    parser.add_argument("--scheduler", choices=["halving"])
    parser.add_argument("--count", type=positive)
    parser.add_argument("--allow-changes", "--allow_changes", action="store_true")


def _read(line: CommandLine) -> "tuple[Script, SweepFile]":
    """Return the script and the file, whose command has the command line's ARGS after its own."""
    from hf_ddp_ext.scripts.sweep.file import is_constant, read

    if not line.rest:
        raise SetupError("Name a sweep file after the flags: hf-ddp sweep [FLAGS] SWEEP.yaml [SCRIPT] [ARGS ...]")
    file = read(Path(line.rest[0]))
    rest = line.rest[1:]
    script = file.command.script
    is_module = line.flags.module
    if rest[:1] in (["-m"], ["--module"]):
        is_module = True
        rest = rest[1:]
    if rest and not rest[0].startswith("-"):
        script, rest = Script(rest[0], is_module), rest[1:]
    if script is None:
        raise SetupError(
            f"Name the script right after {line.rest[0]}, or as `program` in it. Flags of hf-ddp go before the file."
        )
    script.check()
    file.command.arguments += rest
    masking.remember_command(file.command.arguments)
    masking.remember({name: each.at(0) for name, each in file.parameters.items() if is_constant(each)})
    if line.flags.scheduler and file.hyperband:
        raise SetupError(f"--scheduler and early_terminate in {line.rest[0]} both stop trials early. Leave out one.")
    if line.flags.scheduler and file.metric.is_from_training:
        raise SetupError(f"--scheduler ranks trials by an evaluation, so the metric cannot be {file.metric.name!r}.")
    return script, file
