"""A launcher at the start of a file's `command`. The sweep starts its trials' ranks itself."""

import re
from dataclasses import dataclass, field

from hf_ddp_ext.errors import SweepFileError

_INTERPRETER = re.compile(r"\$\{(env|interpreter)\}|(.*[/\\])?(env|python[0-9.]*(\.exe)?)|-u")
_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_LAUNCHERS = (
    *(["accelerate", "launch"], ["accelerate-launch"], ["torchrun"], ["deepspeed"], ["uv", "run"], ["poetry", "run"]),
    *(["-m", "torch.distributed.run"], ["-m", "torch.distributed.launch"], ["-m", "accelerate.commands.launch"]),
)
_RANKS = ("num_processes", "nproc_per_node", "num_gpus")
_HOSTS = ("num_machines", "nnodes", "num_nodes")
# These say only how the ranks find each other, or which environment runs them.
_PLUMBING = (
    *("master_addr", "master_port", "main_process_ip", "main_process_port", "machine_rank", "node_rank", "rdzv_id"),
    *("rdzv_backend", "rdzv_endpoint", "max_restarts", "monitor_interval", "num_cpu_threads_per_process"),
)
_SWITCHES = ("standalone", "multi_gpu", "use_env", "no_local_rank", "quiet", "frozen", "locked", "no_sync", "active")
_VARIABLES = {
    "mixed_precision": "ACCELERATE_MIXED_PRECISION",
    "dynamo_backend": "ACCELERATE_DYNAMO_BACKEND",
    "gpu_ids": "CUDA_VISIBLE_DEVICES",
}


@dataclass
class LauncherSettings:
    """What the words before the script ask for."""

    ranks: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    is_module: bool = False
    config_file: str | None = None
    """That of `accelerate launch`."""


def take(words: list[str]) -> LauncherSettings:
    """Remove all words that stand before the script. A launcher's flag is applied, or refused by name."""
    launch = LauncherSettings()
    launcher = None
    while words:
        start = [re.sub(r".*[/\\]", "", words[0]), *words[1:2]]
        if found := next((each for each in _LAUNCHERS if start[: len(each)] == each), None):
            launcher = " ".join(found).removeprefix("-m ")
            del words[: len(found)]
        elif _INTERPRETER.fullmatch(words[0]):
            del words[0]
        elif variable := _VARIABLE.fullmatch(words[0]):
            launch.variables[variable[1]] = variable[2]
            del words[0]
        elif words[0] in ("-m", "--module"):
            launch.is_module = True
            del words[0]
        elif launcher and words[0].startswith("-"):
            _take_flag(words, launcher, launch)
        else:
            break
    return launch


def _take_flag(words: list[str], launcher: str, launch: LauncherSettings) -> None:
    flag, equals, value = words.pop(0).partition("=")
    name = flag.lstrip("-").replace("-", "_")
    if name == "cpu":
        launch.variables["ACCELERATE_USE_CPU"] = "true"
    if name in ("", "cpu", *_SWITCHES):
        return
    value = value if equals or not words else words.pop(0)
    if name in _RANKS:
        launch.ranks = value
    elif name == "config_file":
        launch.config_file = value
    elif name in _VARIABLES:
        launch.variables |= {} if value == "all" else {_VARIABLES[name]: value}
    elif name not in _PLUMBING and not (name in _HOSTS and value == "1"):
        raise SweepFileError(
            f"command gives {launcher} the flag {flag}, which a sweep cannot apply to its trials. Take it out of the "
            f"file, and start the sweep itself with it: {launcher} {flag} ... -m hf_ddp_ext sweep SWEEP.yaml."
        )
