"""`hf-ddp tune`: better values for an unedited script, and a verdict on them, for the price of a few trainings."""

from argparse import ArgumentParser
from typing import TYPE_CHECKING

from hf_ddp_ext.cli import sweep
from hf_ddp_ext.cli.ranks import CommandLine
from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import logger
from hf_ddp_ext.runner.script.program import Script

if TYPE_CHECKING:
    from hf_ddp_ext.runner.sweep.search import Sweep

_SMALLEST_BUDGET = 6  # the script's own values, one other rate, and two seeds for each
_HELP = f"""\
usage: hf-ddp tune [FLAGS] SCRIPT [ARGS ...]
       hf-ddp tune [FLAGS] -m MODULE [ARGS ...]

Tries a ladder of learning rates around the script's own, and then trains the best and the script's own again on
fresh seeds. It says whether the best is really better. If so, the script's files are those of the best.

FLAGS are those of `hf-ddp launch`, such as --nproc-per-node N, and:

  --budget N               the most that it may spend, in whole trainings (default: 12; more also tries other values)
  --metric NAME            default: the script's metric_for_best_model, or else eval_loss
  --goal GOAL              minimize or maximize (default: by the metric's name)
  --seeds N                the most fresh seeds for each side of the verdict
{sweep.COMMON_HELP}"""


def main(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        print(_HELP, end="")
        return 0 if words else 2
    from hf_ddp_ext.runner.sweep_file.command import Command
    from hf_ddp_ext.runner.sweep_file.file import SweepFile
    from hf_ddp_ext.runner.sweep_file.metric import Metric

    try:
        line = CommandLine.parse("tune", words, _add_flags)
        if not line.rest:
            raise SetupError("Name a script after the flags: hf-ddp tune [FLAGS] SCRIPT [ARGS ...]")
        script = Script(line.rest[0], line.flags.module)
        script.check()
        metric = Metric(line.flags.metric or "", line.flags.goal)
        file = SweepFile("tune", "tune", {}, metric, Command(script, line.rest[1:]), None, None)
        return sweep.start(line, (*sweep.COMMON, "budget"), script, file, _tune, ("metric", "goal"))
    except SetupError as error:
        logger.error(str(error))
        return 2


def _tune() -> "type[Sweep]":
    from hf_ddp_ext.runner.tune.search import Tune

    return Tune


def _add_flags(parser: ArgumentParser) -> None:
    sweep.add_common_flags(parser)
    parser.add_argument("--budget", type=sweep.at_least(_SMALLEST_BUDGET))
    parser.add_argument("--metric")
    parser.add_argument("--goal", type=str.lower, choices=["minimize", "maximize"])
