"""`accelerate launch` starts one process on a machine without GPUs, whatever --num_processes says."""

import re
from pathlib import Path

import psutil


def ignored_request() -> str | None:
    """A warning if this process, which has no peers, was launched with a request for several."""
    try:
        parent = psutil.Process().parent()
        words = parent.cmdline() if parent else []
    except psutil.Error:
        return None
    if not any(Path(word).stem.startswith("accelerate") for word in words[:3]):
        return None
    command = " ".join(words)
    asked = re.search(r"--num[_-]processes[= ](\d+)", command)
    if not asked and (config := re.search(r"--config[_-]file[= ](\S+)", command)) and Path(config[1]).is_file():
        asked = re.search(r'num_processes"?: *(\d+)', Path(config[1]).read_text(errors="replace"))
    if not asked or int(asked[1]) < 2:
        return None
    return (
        f"`accelerate launch` was asked for {asked[1]} processes and started one. To get {asked[1]}, on CPUs too, use "
        f"`accelerate launch --multi_gpu --num_processes {asked[1]}` or `hf-ddp launch --nproc-per-node {asked[1]}`."
    )
