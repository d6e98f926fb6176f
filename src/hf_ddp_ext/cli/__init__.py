"""The `hf-ddp` command. Nothing slow is imported until a subcommand runs."""

import argparse
import sys
from collections.abc import Sequence

from hf_ddp_ext.cli import compare, doctor, launch, run, study, sweep, tune
from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import logger


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="hf-ddp", description="Start and check jobs of several processes.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("tune", help="find better values for an unedited Trainer script", add_help=False)
    commands.add_parser("compare", help="say whether a change to a script is a gain, or noise", add_help=False)
    commands.add_parser("launch", help="run a script on several ranks, with torchrun's flags", add_help=False)
    commands.add_parser("run", help="launch an unedited Trainer script, with this package applied", add_help=False)
    commands.add_parser("sweep", help="search a space of your own with an unedited script", add_help=False)
    doctor.add_arguments(commands.add_parser("doctor", help="check this host, or the network between several"))
    commands.add_parser("study", help="look at a search, steer it, or write its report", add_help=False)
    name, *rest = words or [""]
    if name in ("launch", "run", "study"):
        return int({"launch": launch, "run": run, "study": study}[name].main(rest))
    if (command := {"sweep": sweep, "tune": tune, "compare": compare}.get(name)) is None:
        return doctor.main(parser.parse_args(words), parser)
    if not rest or rest[0] in ("-h", "--help"):
        print(command.HELP, end="")
        return 0 if rest else 2
    try:
        return int(command.main(rest))
    except SetupError as error:
        logger.error(str(error))
        return 2
