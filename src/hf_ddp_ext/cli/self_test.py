"""`hf-ddp doctor --self-test`: start the job of `self_test_job.py` on this host's devices, and judge each step."""

import json
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from hf_ddp_ext.environments import network

START_UP = "start-up"
STUCK_RANK = "a stuck rank is named"
STEPS = (
    START_UP,
    "training equals one process",
    "uneven data equals one process",
    "a search prunes on all ranks",
    "a trial fails on one rank",
    "one rank runs out of memory",
    STUCK_RANK,
)
STEP_LIMIT_S = 60.0
_IMPORT_LIMIT_S = 120.0
# NCCL refuses two ranks on one card, unless they seem to be on different hosts.
ONE_CARD_NCCL = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
ONE_CARD_NCCL |= {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
# torch's store looks up the name of each new connection, and answers nobody meanwhile. By default a lost DNS reply
# stops it for five seconds, which a short hang timeout would take for a cut link.
QUICK_LOOKUPS = {"RES_OPTIONS": "timeout:1 attempts:1"}


@dataclass
class StepResult:
    """One row of the table. `outcome` is "ok", "FAILED" or "not run"."""

    step: str
    outcome: str
    seconds: float = 0.0
    detail: str = ""


def run(args: Namespace, gpus: int) -> list[StepResult]:
    """Every node runs this with the same flags, and each gets a table of its own ranks' view."""
    count = args.nproc_per_node or (max(gpus, 2) if args.nnodes == 1 else max(gpus, 1))
    size = count * args.nnodes
    with tempfile.TemporaryDirectory(prefix="hf_ddp_ext-self-test-") as name, open(Path(name, "log"), "w") as log:
        command = [sys.executable, "-m", "hf_ddp_ext.cli.self_test_job", name]
        ranks = [
            subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            for env in _environments(args, count, gpus)
        ]
        try:
            results = _follow(ranks, Path(name), args.join_timeout + _IMPORT_LIMIT_S, size - 1)
        finally:
            for rank in ranks:
                with suppress(psutil.Error):
                    for process in psutil.Process(rank.pid).children(recursive=True):
                        process.kill()
                rank.kill()
                rank.wait()
    return results + [StepResult(step, "not run") for step in STEPS[len(results) :]]


def _environments(args: Namespace, count: int, gpus: int) -> list[dict[str, str]]:
    shared = {
        "MASTER_ADDR": args.master_addr or "127.0.0.1",
        "MASTER_PORT": str(args.master_port if args.master_addr else network.free_port()),
        "WORLD_SIZE": str(count * args.nnodes),
        "LOCAL_WORLD_SIZE": str(count),
        "HF_DDP_JOIN_TIMEOUT": str(args.join_timeout),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    # A scheduler's variables describe this command, not the ranks that it starts.
    outer = ("SLURM_", "OMPI_", "PMI_", "MV2_", "PET_", "TORCHELASTIC_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(outer)}
    environments = []
    for local in range(count):
        own = {"RANK": str(args.node_rank * count + local), "LOCAL_RANK": str(local)}
        if gpus == 1 < count and args.nnodes == 1 and sys.platform == "linux":
            own |= ONE_CARD_NCCL | {"NCCL_HOSTID": f"rank{local}"}
        environments.append(inherited | shared | QUICK_LOOKUPS | own)
    return environments


def _follow(ranks: list["subprocess.Popen[bytes]"], folder: Path, start_limit: float, stuck: int) -> list[StepResult]:
    results: list[StepResult] = []
    for index, step in enumerate(STEPS):
        began = time.monotonic()
        limit = start_limit if step == START_UP else STEP_LIMIT_S
        path = folder / f"{index}.json"
        is_late = False
        while not (path.exists() or is_late or all(rank.poll() is not None for rank in ranks)):
            time.sleep(0.05)
            is_late = time.monotonic() - began > limit
        output = (folder / "log").read_text(errors="replace")
        if path.exists():
            passed, detail = json.loads(path.read_text())
        elif is_late:
            passed = False
            detail = f"still running after {limit:g} s; {_last_words(output)}"
        else:
            is_named = f"because of rank {stuck} (hang)" in output or "stuck_on_purpose" in output
            passed = step == STUCK_RANK and is_named
            detail = f"rank {stuck} was named, and the job ended" if passed else _last_words(output)
        results.append(StepResult(step, "ok" if passed else "FAILED", round(time.monotonic() - began, 1), detail))
        if not path.exists():
            break
    return results


def _last_words(output: str) -> str:
    report = output.partition("why the job ended")[2].splitlines()[1:2]
    errors = [line for line in output.splitlines() if "Error" in line]
    return (report or errors[-1:] or output.splitlines()[-1:] or ["it printed nothing"])[0].strip()[:400]
