"""`hf-ddp tune`: better values for an unedited script, and a verdict on them, for the price of a few trainings."""

from argparse import ArgumentParser

from hf_ddp_ext.cli import searching
from hf_ddp_ext.cli.ranks import CommandLine
from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.runner.script.program import Script

HELP = f"""\
usage: hf-ddp tune [FLAGS] SCRIPT [ARGS ...]
       hf-ddp tune [FLAGS] -m MODULE [ARGS ...]

Tries a ladder of learning rates around the script's own, and says whether the best is really better. Your files stay
as they are until the final run, which is the script itself, with the values that we advise. SCRIPT may be a notebook.

FLAGS are those of `hf-ddp launch`, such as --nproc-per-node N, and:

  --budget N               the most that it may spend, in whole trainings (default: 12; more also tries other values)
  --no-final-run           find the values, and leave the script's files as they are
  --start-from STORAGE     try the best few rates of an earlier study first
{searching.SCORE_HELP}{searching.COMMON_HELP}"""


def main(words: list[str]) -> int:
    from hf_ddp_ext.runner.sweep_file.command import Command
    from hf_ddp_ext.runner.sweep_file.file import SweepFile
    from hf_ddp_ext.search.metric import Metric

    line = CommandLine.parse("tune", words, _add_flags)
    if not line.rest:
        raise SetupError("Name a script after the flags: hf-ddp tune [FLAGS] SCRIPT [ARGS ...]")
    script = Script(line.rest[0], line.flags.module)
    script.check()
    metric = Metric(line.flags.metric or "", line.flags.goal)
    file = SweepFile("tune", "tune", {}, metric, Command(script, line.rest[1:]), None, None)
    searching.fix_values(file, line.values())
    return searching.start(line, [(script, file)], searching.name_of(script))


def _add_flags(parser: ArgumentParser) -> None:
    searching.add_common_flags(parser)
    searching.add_search_flags(parser)
    searching.add_score_flags(parser)
