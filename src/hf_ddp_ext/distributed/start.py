"""Starting the job's first process group."""

import os
import sys
import threading
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from hf_ddp_ext.distributed import compat
from hf_ddp_ext.distributed.rendezvous import DEFAULT_TIMEOUT_S, TIMEOUT_VARIABLE, Rendezvous
from hf_ddp_ext.environments import backend as backends
from hf_ddp_ext.environments import detect, mpi, network, sagemaker, slurm, torchrun
from hf_ddp_ext.environments.placement import Placement
from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import logger

_groups_started = 0
_attempt: str | None = None
_kept: list[object] = []


def attempt() -> str:
    """Tells this run of the script from earlier ones that used the same store."""
    return _attempt or torchrun.restarts(os.environ)


def accelerator_type() -> str | None:
    if torch.cuda.is_available():
        return "cuda"
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return found.type if found else None


def hardware(use_cpu: bool, shared_gpu: bool = False) -> backends.Hardware:
    built = frozenset(name for name in ("gloo", "nccl", "mpi") if getattr(dist, f"is_{name}_available", bool)())
    return backends.Hardware(sys.platform, None if use_cpu else accelerator_type(), built, shared_gpu)


def join_timeout(given: float | None) -> float:
    try:
        return given if given is not None else float(os.environ.get(TIMEOUT_VARIABLE, DEFAULT_TIMEOUT_S))
    except ValueError:
        raise SetupError(f"{TIMEOUT_VARIABLE}={os.environ[TIMEOUT_VARIABLE]!r} is not a number of seconds.") from None


def start_group_if_launched() -> None:
    """Start a group with the default settings, for CPU and GPU tensors alike, if a launcher asks for one."""
    if dist.is_available() and not dist.is_initialized() and (place := detect.detect(os.environ)):
        start_group(
            place,
            accelerator_type() == "mps",
            None if accelerator_type() == "cuda" else "gloo",
            1800,
            join_timeout(None),
            with_gloo=True,
        )
    elif dist.is_available() and dist.is_initialized() and "nccl" in compat.default_backend():
        _select_own_gpu()


def _select_own_gpu() -> None:
    """`init_process_group` selects no GPU, and NCCL refuses two ranks on one."""
    if torch.cuda.device_count() > 1 and torch.cuda.current_device() == 0:
        export_existing_group()
        bound = dist.group.WORLD and dist.group.WORLD.bound_device_id
        torch.cuda.set_device(bound or int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def start_group(
    place: Placement,
    use_cpu: bool,
    requested: str | None,
    timeout: float,
    join_limit: float,
    with_gloo: bool = False,
    is_quiet: bool = False,
) -> None:
    """Join the other ranks, export torch's variables, and start the group unless that is accelerate's to do."""
    global _groups_started, _attempt
    _groups_started += 1
    on_gpus = hardware(use_cpu).accelerator == "cuda"
    if place.is_on_one_host and not torchrun.agent_hosts_store(os.environ):
        place = replace(place, master_addr=network.LOOPBACK)
    assert place.master_addr and place.master_port
    known = place.interface if place.interface in network.interfaces() else None
    join = Rendezvous(
        noun="rank",
        index=place.rank,
        size=place.size,
        host=place.master_addr,
        port=place.master_port,
        serves=place.rank == 0 and not torchrun.agent_hosts_store(os.environ),
        timeout=join_limit,
        prefix=f"hf_ddp_ext/start/{_groups_started}/",
        interface=os.environ.get("GLOO_SOCKET_IFNAME") or (known if place.local_size != place.size else None),
        facts={"local_rank": place.local_rank, "gpus": _gpu_ids() if on_gpus else []},
        store_is_reused=torchrun.agent_hosts_store(os.environ),
        on_one_host=place.is_on_one_host,
    )
    joined = join.run()
    _attempt = join.prefix.replace("/", ".")
    local_ranks = _local_ranks(joined.members)
    neighbours = sum(member["stack"] == network.network_stack() for member in joined.members)
    place = replace(place, local_rank=local_ranks[place.rank], local_size=place.local_size or neighbours)
    os.environ.update(detect.variables(place))
    joined.export_interface()

    gpus = [each["gpus"][local % len(each["gpus"])] for each, local in zip(joined.members, local_ranks, strict=True)
            if each["gpus"]]  # fmt: skip
    if 0 < len(gpus) < place.size:
        raise SetupError("Some ranks have a GPU and some have none. Give each rank one, or set use_cpu=True.")
    backend, reason = backends.choose(hardware(use_cpu, shared_gpu=len(set(gpus)) < len(gpus)), requested)
    if place.rank == 0 and not is_quiet:
        via = f" over {joined.interface}" if joined.interface else ""
        logger.info(f"{place.size} ranks from {place.launcher}{via}; backend {backend or 'default'}: {reason}.")
    if backend not in ("gloo", "nccl"):
        _kept.append(joined)  # accelerate's group will share the server, which must not close in between
        return
    if backend == "nccl" and (with_gloo or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"):
        backend = "cuda:nccl,cpu:gloo"  # offloading and full state dicts send CPU tensors
    if on_gpus:
        torch.cuda.set_device(local_ranks[place.rank] % torch.cuda.device_count())
    if "nccl" in backend and sagemaker.container(os.environ):
        os.environ.update({name: value for name, value in sagemaker.efa_variables().items() if name not in os.environ})
    if "nccl" in backend:
        timeout += 30  # NCCL's watchdog ends the process without a cause, so ours must come first
    # Gloo's own limit for connecting is about five times `timeout`.
    bound = threading.Timer(max(join_limit, 30), _give_up, [place, joined.interface])
    bound.daemon = True
    bound.start()
    try:
        compat.init_process_group(backend, joined.store.under("torch").for_torch(), place.rank, place.size, timeout)
    finally:
        bound.cancel()


def _gpu_ids() -> list[str]:
    """Device numbers cannot tell whether ranks share a card, since each rank may see different cards."""
    host = os.environ.get("NCCL_HOSTID", "")  # NCCL lets ranks share a card if they seem to be on different hosts
    return [f"{host}{torch.cuda.get_device_properties(index).uuid}" for index in range(torch.cuda.device_count())]


def _local_ranks(members: list[dict[str, Any]]) -> list[int]:
    seen: dict[str, int] = {}
    local_ranks = []
    for member in members:
        count = seen[member["stack"]] = seen.get(member["stack"], -1) + 1
        local_ranks.append(count if member["local_rank"] is None else member["local_rank"])
    return local_ranks


def _give_up(place: Placement, interface: str | None) -> None:
    logger.error(
        f"All {place.size} ranks joined, but rank {place.rank} could not connect to them over {interface} within the "
        "join timeout. One may have died since; if not, run `hf-ddp doctor` with the same node flags on every host."
    )
    compat.exit_now(1)


def export_existing_group() -> None:
    """Fill in the variables that accelerate reads, for a group that was started without them."""
    rank = dist.get_rank()
    size = dist.get_world_size()
    if "LOCAL_RANK" not in os.environ:
        found = mpi.detect(os.environ) or slurm.detect(os.environ)
        on_gpu = torch.cuda.is_available() and torch.cuda.current_device()
        os.environ["LOCAL_RANK"] = str(found.local_rank if found and found.local_rank is not None else on_gpu or rank)
    os.environ.setdefault("RANK", str(rank))
    os.environ.setdefault("WORLD_SIZE", str(size))
    if "MASTER_ADDR" not in os.environ:
        os.environ.setdefault("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"])  # or accelerate asks for a master
