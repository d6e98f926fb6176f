"""Stopping a script that cannot be scored, at the moment that it shows why."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import NoReturn

from hf_ddp_ext.errors import SearchRefused
from hf_ddp_ext.patching import apply_for_good, when_imported
from hf_ddp_ext.runner.script import audit

Stop = Callable[[Exception], NoReturn]

_LAUNCHER = re.compile(
    r"(?:^|[\s/\\])(torchrun|accelerate(?:\.exe)?[ -]launch|accelerate\.commands\.launch"
    r"|torch\.distributed\.(?:run|launch)|llamafactory-cli train|axolotl train)(?:\.exe)?(?:\s|$)"
    r"|^(?:\S*[/\\])?(deepspeed|mpirun|mpiexec|srun|sbatch)\s"
)
_COMMAND_AT = {"subprocess.Popen": 1, "os.posix_spawn": 1, "os.system": 0, "os.exec": 1}


def refuse_own_search(script: str, stop: Stop) -> None:
    refuse = partial(_search, script, stop)
    when_imported("optuna.study.study", lambda module: apply_for_good(module.Study, "ask", refuse))
    when_imported("ray.tune.tuner", lambda module: apply_for_good(module.Tuner, "fit", refuse))


def refuse_search_of(trainer_class: type, script: str, stop: Stop) -> None:
    apply_for_good(trainer_class, "hyperparameter_search", partial(_search, script, stop))


def _search(script: str, stop: Stop, *call: object, **options: object) -> NoReturn:
    stop(
        SearchRefused(
            f"{script} runs a search of its own, so it has no one score. Run it as it is with `hf-ddp run`, or name a "
            "script that trains with one set of values."
        )
    )


def refuse_launchers(script: str, stop: Stop) -> None:
    def hear(event: str, args: tuple[object, ...]) -> None:
        given = args[_COMMAND_AT[event]]
        words = given if isinstance(given, list | tuple) else [given]
        command = " ".join(os.fsdecode(word) if isinstance(word, bytes) else str(word) for word in words)
        if found := _LAUNCHER.search(command):
            stop(launcher_refusal(script, found[1] or found[2]))
        if event == "os.exec":
            stop(launcher_refusal(script, command.partition(" ")[0]))

    def refuse_elastic_launch(module: object) -> None:
        apply_for_good(module, "launch_agent", partial(_launch, script, stop))

    audit.listen(_COMMAND_AT, hear)
    when_imported("torch.distributed.launcher.api", refuse_elastic_launch)
    when_imported(
        "torch.multiprocessing", lambda module: apply_for_good(module, "spawn", partial(_launch, script, stop))
    )


def _launch(script: str, stop: Stop, *call: object, **options: object) -> NoReturn:
    stop(launcher_refusal(script, "processes of its own"))


def launcher_refusal(script: str, what: str) -> SearchRefused:
    return SearchRefused(
        f"{script} starts a launcher ({what}), and the training would run where we cannot see it. Name the script or "
        "module that the launcher runs, and give hf-ddp --nproc-per-node. For LLaMA-Factory that is "
        "-m llamafactory.launcher, and for axolotl -m axolotl.cli.train."
    )


def refuse_other_devices(script: str, own: Mapping[str, str], stop: Stop) -> None:
    """Stop a script that changes one of the variables in `own`, which give this trial its share of the devices."""

    def hear(event: str, args: tuple[object, ...]) -> None:
        name, value = (os.fsdecode(each) for each in args)  # type: ignore[arg-type]
        if name in own and value != own[name]:
            stop(
                SearchRefused(
                    f"{script} sets {name} to {value!r}, so trials side by side would all use the same devices. Let it "
                    f"use os.environ.setdefault, and set {name} for this command. Or run one trial at a time."
                )
            )

    audit.listen(["os.putenv"], hear)


def resume_refusal(script: str, checkpoint: str) -> SearchRefused:
    return SearchRefused(
        f"{script} would resume from {checkpoint}, which an earlier run has left, so a trial would not train with its "
        "own values. Move that checkpoint away, or give the script another output folder."
    )
