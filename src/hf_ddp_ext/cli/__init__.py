"""The `hf-ddp` command. Nothing slow is imported until a subcommand runs."""

import argparse
import sys
from collections.abc import Sequence

from hf_ddp_ext.cli import doctor, launch, run, study, sweep, tune


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="hf-ddp", description="Start and check jobs of several processes.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("tune", help="find better values for an unedited Trainer script", add_help=False)
    commands.add_parser("launch", help="run a script on several ranks, with torchrun's flags", add_help=False)
    commands.add_parser("run", help="launch an unedited Trainer script, with this package applied", add_help=False)
    commands.add_parser("sweep", help="search a space of your own with an unedited script", add_help=False)
    doctor.add_arguments(commands.add_parser("doctor", help="check this host, or the network between several"))
    commands.add_parser("study", help="look at a search, steer it, or write its report", add_help=False)
    if words and (
        command := {"launch": launch, "run": run, "sweep": sweep, "tune": tune, "study": study}.get(words[0])
    ):
        return int(command.main(words[1:]))
    return doctor.main(parser.parse_args(words), parser)
