"""Tasks started by srun."""

import re
from dataclasses import replace

from hf_ddp_ext.environments.placement import Env, Placement, from_variables, number

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script, and salloc's interactive shell


def detect(env: Env) -> Placement | None:
    # A batch shell has SLURM_PROCID and SLURM_NTASKS too, but no peers.
    in_step = any(name.startswith("SLURM_STEP") for name in env) and "SLURM_PTY_PORT" not in env
    step = number(env, "SLURM_STEP_ID") or 0
    if not in_step or not 0 <= step < _FIRST_SPECIAL_STEP:
        return None
    size = "SLURM_STEP_NUM_TASKS" if env.get("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    found = from_variables(env, "Slurm", "SLURM_PROCID", size, "SLURM_LOCALID", "")
    if found is None:
        return None
    counts = tasks_per_node(env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE", ""))
    node = number(env, "SLURM_NODEID") or 0
    local_size = counts[node] if node < len(counts) and sum(counts) == found.size else None
    return replace(found, local_size=local_size, master_addr=master(env), job_id=job_id(env))


def master(env: Env) -> str | None:
    """The first host of a list such as 'g[08-10,15],r[1-2]b[0-3]'."""
    hosts = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).split(",")[0] if hosts else None


def job_id(env: Env) -> str:
    return f"{env['SLURM_JOB_ID']}.{env.get('SLURM_STEP_ID', '')}" if "SLURM_JOB_ID" in env else ""


def tasks_per_node(text: str) -> list[int]:
    """'4(x2),3' means 4, 4, 3."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]
