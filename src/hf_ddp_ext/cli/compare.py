"""`hf-ddp compare`: a verdict on one script, or one set of values, against another."""

import zlib
from argparse import ArgumentParser

from hf_ddp_ext.cli import searching
from hf_ddp_ext.cli.ranks import CommandLine, values_in
from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.runner.script.program import Script

_USAGE = "hf-ddp compare [FLAGS] SCRIPT [ARGS ...] --vs [--set NAME=VALUE ...] [SCRIPT] [ARGS ...]"
HELP = f"""\
usage: {_USAGE}

Trains both sides on a few seeds, and says whether the second is better than the first, worse, or not clearly different.
Without a script, the second side has the first's, with its ARGS. None of your files is changed.

FLAGS are those of `hf-ddp launch`, such as --nproc-per-node N, and:

  --tune                   first give each side its own best learning rate
  --expect OUTCOME         better or not-worse: exit with 3 if the second side is not
  --budget N               the most that it may spend, in whole trainings (default with --tune: 24)
{searching.SCORE_HELP}{searching.COMMON_HELP}"""


def main(words: list[str]) -> int:
    from hf_ddp_ext.runner.sweep_file.command import Command
    from hf_ddp_ext.runner.sweep_file.file import SweepFile
    from hf_ddp_ext.search.metric import Metric

    line = CommandLine.parse("compare", words, _add_flags)
    if "--vs" not in line.rest[1:-1]:
        raise SetupError(f"Name both sides, with --vs between them: {_USAGE}")
    middle = line.rest.index("--vs")
    first = Command(Script(line.rest[0], line.flags.module), line.rest[1:middle])
    settings, rest = _take_settings(line.rest[middle + 1 :])
    is_module = rest[:1] in (["-m"], ["--module"])
    if len(rest) > is_module and not rest[is_module].startswith("-"):
        second = Command(Script(rest[is_module], is_module), rest[is_module + 1 :])
    else:
        second = Command(first.script, [*first.arguments, *rest])
    # Each pair of sides has a study of its own, so that one script can be compared with several others.
    pair = ascii([line.rest, line.flags.set, line.flags.tune, line.flags.metric, line.flags.goal])
    name = f"compare-{zlib.crc32(pair.encode()):08x}"
    metric = Metric(line.flags.metric or "", line.flags.goal)
    sides = []
    for command, values in ((first, line.values()), (second, line.values() | values_in(settings))):
        assert command.script is not None
        command.script.check()
        file = SweepFile(name, "compare", {}, metric, command, None, None)
        searching.fix_values(file, values)
        sides.append((command.script, file))
    return searching.start(line, sides, searching.name_of(sides[0][0]))


def _take_settings(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the NAME=VALUE of each leading `--set`, and the words that follow."""
    settings = []
    while words and words[0].partition("=")[0] == "--set":
        joined = words[0].partition("=")[2]
        settings.append(joined or "".join(words[1:2]))
        words = words[1 if joined else 2 :]
    return settings, words


def _add_flags(parser: ArgumentParser) -> None:
    searching.add_common_flags(parser)
    searching.add_score_flags(parser)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--expect", choices=["better", "not-worse"])
