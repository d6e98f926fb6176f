"""`hf-ddp run`: an unedited script, with the package applied to its training arguments and trainers."""

import os

from hf_ddp_ext.cli.ranks import CommandLine
from hf_ddp_ext.environments.detect import detect
from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import logger
from hf_ddp_ext.runner.script import hooks
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.script.routes import Routes
from hf_ddp_ext.runner.script.source import Source

_HELP = """\
usage: hf-ddp run [FLAGS] SCRIPT [ARGS ...]
       hf-ddp run [FLAGS] -m MODULE [ARGS ...]

Runs a Trainer script as if its training arguments had DDPArgumentsMixin and its trainers had DDPCallback. A script
that uses HfArgumentParser also takes --ddp_hang_timeout and the package's other arguments among its ARGS. SCRIPT may
be a notebook.

  --set NAME=VALUE  give the script a value: as a flag, a Hydra key, a key of wandb.config or of a config file, a
                    constant, a field of its training arguments, or Class.field, such as LoraConfig.r

Other FLAGS are those of `hf-ddp launch`, such as --nproc-per-node N. Without them the script runs in this process:
alone, or as one rank if torchrun, srun, mpirun or accelerate has started it.
"""


def main(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        print(_HELP, end="")
        return 0 if words else 2
    try:
        line = CommandLine.parse("run", words, lambda parser: None)
        if not line.rest:
            raise SetupError("Name a script after the flags: hf-ddp run [FLAGS] SCRIPT [ARGS ...]")
        script = Script(line.rest[0], line.flags.module)
        arguments = line.rest[1:]
        script.check()
        values = line.values()
        if line.starts_ranks:
            return line.start_ranks(line.own_words(["set"]))
        line.become_rank()
        placement = detect(os.environ)
    except SetupError as error:
        logger.error(str(error))
        return 2
    if placement is None or placement.rank == 0:
        for note in Source(script).notes():
            logger.info(note)
    if os.path.isdir(".hf-ddp-undo"):  # a command was killed, or is running
        from hf_ddp_ext.runner.undo import restoring

        restoring.put_back(restoring.home_of_list())
    if not values:
        hooks.install()
        script.run(arguments)
        return 0
    return _run_with(Routes(script, values), arguments)


def _run_with(routes: Routes, arguments: list[str]) -> int:
    try:
        routes.run(arguments)
        routes.refuse_lost_names()
    except SetupError as error:
        logger.error(str(error))
        return 2
    return 0
