"""The environment that makes a group's children an ordinary job, with ranks, a port and devices of its own."""

import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from hf_ddp_ext.environments import network

_OF_LAUNCHERS = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_", "GROUP_", "ROLE_", "PET_"),
    *("TORCHELASTIC_", "OMPI_COMM_WORLD_", "MV2_COMM_WORLD_", "PMI_", "MPI_LOCAL", "SLURM_STEP"),
)
_DEVICES = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Seat:
    """Where an agent is."""

    host: str
    address: str
    """How other hosts reach it."""
    device: str | None
    """Its entry of CUDA_VISIBLE_DEVICES. It is None if it sees one device at most, as under Slurm's binding."""

    @classmethod
    def own(cls) -> "Seat":
        count = torch.cuda.device_count()  # it asks NVML, and creates no context
        visible = os.environ[_DEVICES].split(",") if os.environ.get(_DEVICES) else list(map(str, range(count)))
        device = visible[int(os.environ.get("LOCAL_RANK", 0)) % count] if count > 1 else None
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        return cls(
            network.network_stack(), network.address_of(interface) if interface else socket.gethostname(), device
        )


def spans_hosts(seats: Sequence[Seat]) -> bool:
    return len({seat.host for seat in seats}) > 1


def without_launcher(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not name.startswith(_OF_LAUNCHERS)}


def variables_for(seats: Sequence[Seat], rank: int, port: int, is_whole_job: bool) -> dict[str, str]:
    """Return what torchrun would set for one of these ranks. As there, the agent of rank 0 serves the store."""
    local = [index for index, seat in enumerate(seats) if seat.host == seats[rank].host]
    hosts = list(dict.fromkeys(seat.host for seat in seats))
    numbers = {"RANK": rank, "WORLD_SIZE": len(seats), "LOCAL_RANK": local.index(rank), "LOCAL_WORLD_SIZE": len(local)}
    numbers |= {"GROUP_RANK": hosts.index(seats[rank].host), "GROUP_WORLD_SIZE": len(hosts), "MASTER_PORT": port}
    if "SLURM_PROCID" in os.environ:
        numbers |= {"SLURM_PROCID": rank, "SLURM_NTASKS": len(seats), "SLURM_LOCALID": local.index(rank)}
    found = {name: str(number) for name, number in numbers.items()}
    found["MASTER_ADDR"] = seats[0].address if spans_hosts(seats) else network.LOOPBACK
    found |= {
        "TORCHELASTIC_RUN_ID": "hf-ddp",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }
    devices = [seats[index].device for index in local]
    if all(devices) and not is_whole_job:
        found[_DEVICES] = ",".join(dict.fromkeys(map(str, devices)))
    return found
