"""`hf-ddp sweep`: a search over the values of an unedited script."""

import os
from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING

from hf_ddp_ext.cli import searching
from hf_ddp_ext.cli.ranks import CommandLine
from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.runner import accelerate_config
from hf_ddp_ext.runner.script.program import Script

if TYPE_CHECKING:
    from hf_ddp_ext.runner.sweep_file.file import SweepFile

HELP = f"""\
usage: hf-ddp sweep [FLAGS] SWEEP.yaml [SCRIPT] [ARGS ...]
       hf-ddp sweep [FLAGS] SWEEP.yaml -m MODULE [ARGS ...]

Runs a Trainer script once for each trial, as a job of its own, and then for real with the best values. SWEEP.yaml
has the format of Weights & Biases sweeps, and its `program` may stand for SCRIPT:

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
  --no-final-run           find the values, and leave the script's files as they are
  --start-from STORAGE     try the best few settings of an earlier study first
{searching.COMMON_HELP}"""


def main(words: list[str]) -> int:
    line = CommandLine.parse("sweep", words, _add_flags)
    script, file = _read(line)
    if script is None:
        return _check_file_alone(file, line.flags.seed)
    launch = file.command.launch
    ranks = accelerate_config.apply(launch.config_file) if launch.config_file and not line.flags.config_file else 1
    if devices := launch.variables.get("CUDA_VISIBLE_DEVICES"):
        os.environ["CUDA_VISIBLE_DEVICES"] = devices
    searching.fix_values(file, line.values())
    return searching.start(line.on_ranks(launch.ranks or ranks), [(script, file)], Path(line.rest[0]).stem)


def _add_flags(parser: ArgumentParser) -> None:
    searching.add_common_flags(parser)
    searching.add_search_flags(parser)
    parser.add_argument("--scheduler", choices=["halving"])
    parser.add_argument("--count", type=searching.at_least(1))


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
    if line.flags.dry_run and not is_named and (script is None or script.path is None):
        return None, file
    if script is None:
        raise SetupError(
            f"Name the script right after {line.rest[0]}, or as `program` in it. Flags of hf-ddp go before the file."
        )
    script.check()
    return script, file


def _check_file_alone(file: "SweepFile", seed: int | None) -> int:
    from hf_ddp_ext.runner.sweep.script_command import show
    from hf_ddp_ext.runner.sweep.script_setup import ScriptSetup
    from hf_ddp_ext.runner.sweep_file import sampling

    setup = ScriptSetup(file.command.script or Script("SCRIPT"), file)
    show(f"The file is in order. Its program, {setup.script.name}, is not here, so only the file has been checked.")
    for values in sampling.first_values(file, seed):
        show(setup.command_for(values, ""))
    return 0
