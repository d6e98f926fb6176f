"""The environment that makes a group's children an ordinary job, with ranks, a port and devices of its own."""

import os
import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from hf_ddp_ext.environments import network

_OF_LAUNCHERS = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|NODE_RANK|ROLE_NAME|MASTER_(ADDR|PORT)|PMI_(RANK|SIZE|FD)"
    r"|PET_(NNODES|NPROC_PER_NODE|NODE_RANK|MASTER_ADDR|MASTER_PORT|RDZV_\w+|STANDALONE|MAX_RESTARTS)"
    r"|MPI_LOCAL(RANKID|NRANKS)|(TORCHELASTIC|OMPI_COMM_WORLD|MV2_COMM_WORLD)_\w+|SLURM_STEP\w*"
)
_DEVICE_VARIABLES = {
    "cuda": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "rocr": ("ROCR_VISIBLE_DEVICES",),
    "xpu": ("ZE_AFFINITY_MASK",),
    "npu": ("ASCEND_RT_VISIBLE_DEVICES",),
    "mlu": ("MLU_VISIBLE_DEVICES",),
}
"""By torch's module for a kind of device. HIP's variable chooses among the devices that ROCr's leaves visible."""


def visible_devices() -> dict[str, list[str]]:
    """Return each variable that chooses this host's devices, with its entries. No device is initialised."""
    for names in _DEVICE_VARIABLES.values():
        # With MIG, torch may count one device however many are listed.
        if found := {name: os.environ[name].replace(" ", "").split(",") for name in names if name in os.environ}:
            return found
    for kind, names in _DEVICE_VARIABLES.items():
        if count := getattr(torch, kind).device_count() if hasattr(torch, kind) else 0:
            return {names[-1]: [str(index) for index in range(count)]}
    return {}


@dataclass(frozen=True)
class Seat:
    """Where an agent is."""

    host: str
    address: str
    """How other hosts reach it."""
    devices: dict[str, list[str]]
    """Its share of `visible_devices`. It is empty if it sees one device at most, as under Slurm's binding."""

    @classmethod
    def own(cls, sharing: int | None) -> "Seat":
        """Return this agent's seat, with one device. With `sharing`, that many agents divide the host's devices."""
        rank = int(os.environ.get("LOCAL_RANK", 0))
        devices = {}
        for name, entries in visible_devices().items():
            each = max(1, len(entries) // sharing) if sharing else 1
            if len(entries) > 1:
                devices[name] = entries[rank * each % len(entries) :][:each]
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        address = network.address_of(interface) if interface else socket.gethostname()
        return cls(network.network_stack(), address, devices)


def share_devices(seats: Sequence[Seat]) -> bool:
    """Tell whether two of these agents have the same device."""
    used = [(seat.host, name, entry) for seat in seats for name, entries in seat.devices.items() for entry in entries]
    return len(set(used)) < len(used)


def spans_hosts(seats: Sequence[Seat]) -> bool:
    return len({seat.host for seat in seats}) > 1


def without_launcher(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not _OF_LAUNCHERS.fullmatch(name)}


def variables_for(seats: Sequence[Seat], rank: int, port: int) -> dict[str, str]:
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
    return found


def devices_for(seats: Sequence[Seat], rank: int) -> dict[str, str]:
    """Return the variables that leave one of these ranks only the devices that they have on its host."""
    local = [seat for seat in seats if seat.host == seats[rank].host]
    names = [name for name in seats[rank].devices if all(name in seat.devices for seat in local)]
    return {name: ",".join(dict.fromkeys(entry for seat in local for entry in seat.devices[name])) for name in names}
