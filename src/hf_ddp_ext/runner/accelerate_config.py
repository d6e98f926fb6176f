"""accelerate's config files, and the `accelerate launch` that may have started this command."""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.runner import compat

_LIMIT_S = 300
_APPLIED = "HF_DDP_CONFIG_FILE"
_SETTINGS = re.compile(r"(ACCELERATE|FSDP|MEGATRON_LM|PARALLELISM_CONFIG)_\w+")
_DEVICES = re.compile(r"\w+_VISIBLE_DEVICES|ZE_AFFINITY_MASK")


def apply(config_file: str) -> int:
    """Set the variables that `accelerate launch` would, and return the file's number of ranks on this host.

    accelerate runs in another process, because a script may set HF_HOME before it imports that.
    """
    if not os.path.isfile(config_file):
        raise SetupError(f"There is no config file of accelerate's at {config_file!r}.")
    if os.environ.get(_APPLIED) == config_file:  # by the command that has started this rank
        return 1
    command = [sys.executable, "-m", __name__, config_file]
    try:
        asked = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_LIMIT_S)
    except subprocess.TimeoutExpired:
        raise SetupError(
            f"accelerate has not read {config_file} in {_LIMIT_S} s. Try `accelerate env --config_file {config_file}`."
        ) from None
    if asked.returncode:
        raise SetupError(f"accelerate cannot use {config_file}: {asked.stderr.strip().splitlines()[-1]}")
    variables, ranks, hosts = json.loads(asked.stdout.splitlines()[-1])
    if hosts > 1:
        raise SetupError(
            f"{config_file} is for {hosts} machines. Start the command on each with "
            f"accelerate launch --config_file {config_file} -m hf_ddp_ext ..."
        )
    os.environ.update(variables | {_APPLIED: config_file})
    return int(ranks)


def applied_file() -> str | None:
    return os.environ.get(_APPLIED)


def settings() -> list[str]:
    """Return what accelerate's variables say of sharding and precision, and the DeepSpeed config that they name."""
    found = sorted(f"{name}={value}" for name, value in os.environ.items() if _SETTINGS.fullmatch(name))
    with suppress(OSError):
        found.append(Path(os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "")).read_text(errors="replace"))
    return found


def shards() -> bool:
    return any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED"))


def outer_launcher() -> list[str] | None:
    """Return `accelerate launch` and its flags, if that has started this process."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents()[:2]:  # DeepSpeed's launcher may stand between
            words = parent.cmdline()
            starts = [place for place, word in enumerate(words[:3]) if Path(word).name.startswith("accelerate")]
            ends = [place for place, word in enumerate(words) if Path(word).name in ("hf_ddp_ext", "hf-ddp")]
            if starts and ends:
                flags = words[starts[0] + 1 : ends[0]]
                plain = [word for word in flags if word not in ("launch", "-m", "--module", "--no_python")]
                return ["accelerate", "launch", *plain]
    return None


if __name__ == "__main__":
    everything, *counts = compat.accelerate_variables(sys.argv[1])
    wanted = {
        name: value for name, value in everything.items() if _SETTINGS.fullmatch(name) or _DEVICES.fullmatch(name)
    }
    print(json.dumps([wanted, *counts]))
