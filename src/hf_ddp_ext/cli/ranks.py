"""What the commands that run a script share: telling their flags from its own, and starting ranks of themselves."""

import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from hf_ddp_ext import masking
from hf_ddp_ext.cli import launch
from hf_ddp_ext.environments import detect, mpi, slurm, torchrun
from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import nearest
from hf_ddp_ext.runner import accelerate_config
from hf_ddp_ext.runner.script.compat import flags_of
from hf_ddp_ext.runner.script.flags import Value, from_text


@dataclass
class CommandLine:
    """A command's words, cut where its flags end."""

    command: str
    flags: Namespace
    rest: list[str]
    starts_ranks: bool
    """False if this process is itself a rank, or is to run alone."""
    words: list[str]
    add_flags: Callable[[ArgumentParser], None]

    @classmethod
    def parse(cls, command: str, words: list[str], add_flags: Callable[[ArgumentParser], None]) -> "CommandLine":
        """Read the flags, and apply `--config-file`."""
        line = cls._parse(command, words, add_flags)
        return line.on_ranks(accelerate_config.apply(line.flags.config_file)) if line.flags.config_file else line

    def on_ranks(self, count: int | str) -> "CommandLine":
        """Return the command with this many ranks on this host, unless its flags or a launcher have chosen them."""
        if str(count) == "1" or self.starts_ranks or detect.detect(os.environ):
            return self
        return self._parse(self.command, [f"--nproc-per-node={count}", *self.words], self.add_flags)

    @classmethod
    def _parse(cls, command: str, words: list[str], add_flags: Callable[[ArgumentParser], None]) -> "CommandLine":
        """torch is imported only for its launcher's flags, so that a rank's script is the first to import it."""
        parser = ArgumentParser(f"hf-ddp {command}", usage=f"see `hf-ddp {command} --help`", allow_abbrev=False)
        parser.add_argument("-m", "--module", action="store_true")
        parser.add_argument("--join-timeout", "--join_timeout", type=float)
        _add_own_flags(parser)
        add_flags(parser)
        # Kubeflow passes torchrun's flags in variables.
        by_variables = "LOCAL_RANK" not in os.environ and any(name.startswith("PET_") for name in os.environ)
        end, unknown = _end_of_flags(parser, words)
        if not (unknown or by_variables):
            flags = parser.parse_args(words[:end])
            return cls(command, flags, words[end:], False, words, add_flags)
        parser = launch.make_parser(f"hf-ddp {command}")
        _add_own_flags(parser)
        add_flags(parser)
        end, unknown = _end_of_flags(parser, words)
        if unknown:
            raise SetupError(f"hf-ddp {command} has no flag {unknown}.{nearest(unknown, flags_of(parser))}")
        flags = parser.parse_args([*words[:end], "hf_ddp_ext"])
        if flags.no_python or flags.run_path:
            raise SetupError(f"hf-ddp {command} runs Python in its own way, so leave out --no-python and --run-path.")
        return cls(command, flags, words[end:], True, words, add_flags)

    def start_ranks(self, words: list[str]) -> int:
        """Start this host's ranks, each as this command with `words`, and return the exit code."""
        outer = mpi.detect(os.environ) or slurm.detect(os.environ)
        nodes = self.flags.nnodes.rpartition(":")[2]
        if torchrun.is_elastic(os.environ) or (outer and nodes.isdigit() and outer.size > int(nodes)):
            raise SetupError(
                f"{outer.launcher if outer else 'torchrun'} has started this process as one of a job's ranks, and "
                "each would start a job of its own. Leave out --nproc-per-node and torchrun's other flags, or start "
                "one process on each host and pass --nnodes."
            )
        self.flags.module = True
        self.flags.training_script_args = [self.command, *words]
        return launch.start(self.flags, f"hf-ddp {self.command}")

    def own_words(self, names: Iterable[str]) -> list[str]:
        """Return these flags as they were given, for the ranks that this command starts."""
        words = []
        for name in names:
            value = getattr(self.flags, name)
            if value is not None and value is not False:
                words += [
                    f"--{name}" if each is True else f"--{name}={each}"
                    for each in (value if isinstance(value, list) else [value])
                ]
        return [*words, *(["-m"] if self.flags.module else []), *self.rest]

    def values(self) -> dict[str, Value]:
        """Return those of `--set NAME=VALUE`."""
        return values_in(self.flags.set or ())

    def become_rank(self) -> None:
        if self.flags.join_timeout is not None:
            if not self.flags.join_timeout > 0:
                raise SetupError(f"--join-timeout must be above 0, not {self.flags.join_timeout:g}.")
            os.environ["HF_DDP_JOIN_TIMEOUT"] = str(self.flags.join_timeout)


def _add_own_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--set", action="append")
    parser.add_argument("--config-file", "--config_file")


def values_in(settings: Iterable[str]) -> dict[str, Value]:
    pairs = [word.partition("=") for word in settings]
    for name, equals, _ in pairs:
        if not (equals and re.fullmatch(r"\w[\w./-]*", name)):
            raise SetupError(f"--set takes NAME=VALUE, as in --set learning_rate=3e-4, and not {name!r}.")
    values = {name: from_text(text) for name, _, text in pairs}
    masking.remember(values)
    return values


def _end_of_flags(parser: ArgumentParser, words: list[str]) -> tuple[int, str | None]:
    """Return where the flags end, or the first unknown one. argparse would also examine the script's flags."""
    known = flags_of(parser)
    index = 0
    while index < len(words) and words[index].startswith("-"):
        flag, equals, _ = words[index].partition("=")
        longer = [action for name, action in known.items() if parser.allow_abbrev and name.startswith(flag)]
        action = known.get(flag) or next(iter(longer), None)
        if action is None:
            return index, flag
        index += 1 if equals or action.nargs == 0 else 2
    return index, None
