"""One answer from all launchers' variables."""

import zlib
from dataclasses import replace

from hf_ddp_ext.environments import kubeflow, mpi, sagemaker, slurm, torchrun
from hf_ddp_ext.environments.network import LOOPBACK
from hf_ddp_ext.environments.placement import Env, Placement, number, quote
from hf_ddp_ext.errors import SetupError


def detect(env: Env) -> Placement | None:
    """This process's place in its job, with a master and a port, or None if no launcher started it."""
    found = _innermost(env)
    if found is None:
        return None
    container = sagemaker.container(env)
    address = env.get("MASTER_ADDR")
    if not address and found.is_on_one_host:
        address = LOOPBACK
    address = address or found.master_addr or (container and container.master) or slurm.master(env)
    if not address:
        raise SetupError(
            f"{found.launcher} started {found.size} ranks ({found.quoted}) but names no master. Set MASTER_ADDR to "
            "the host of rank 0 on every rank; with Open MPI, `mpirun -x MASTER_ADDR=HOST ...`."
        )
    port = number(env, "MASTER_PORT") or found.master_port or (container and container.port) or _port(found, env)
    if not 0 < port < 65536:
        raise SetupError(f"MASTER_PORT={port} is not a port. Use a number from 1 to 65535.")
    return replace(found, master_addr=address, master_port=port, interface=container.interface if container else None)


def _innermost(env: Env) -> Placement | None:
    named = torchrun.detect(env)
    if named and torchrun.is_elastic(env):
        return named  # mpirun or srun may have started the agents, but not the ranks
    by_mpi = mpi.detect(env)
    by_slurm = slurm.detect(env)
    if by_mpi and by_slurm and by_mpi.local_size is None:
        by_mpi = None  # srun's own PMI variables
    outer = by_mpi or by_slurm or kubeflow.detect(env)
    if outer and outer.size == 1:
        outer = None
    if named and outer:
        if (named.rank, named.size) == (outer.rank, outer.size):
            return outer
        starts_more = named.local_rank is not None and named.size > outer.size and named.size % outer.size == 0
        if not starts_more:
            raise SetupError(
                f"{named.quoted} contradicts {outer.launcher} ({outer.quoted}). Unset RANK and WORLD_SIZE: "
                f"they are taken from {outer.launcher}."
            )
    found = named or outer or sagemaker.detect(env)
    size = number(env, "WORLD_SIZE")
    if size is not None and size != (found.size if found else 1):
        source = f"{found.launcher} ({found.quoted})" if found else "a process with no RANK"
        raise SetupError(f"WORLD_SIZE={size} contradicts {source}. Unset it, or start the ranks with `hf-ddp launch`.")
    if found is None and number(env, "RANK"):
        raise SetupError(f"{quote(env, 'RANK')} is set but WORLD_SIZE is not. Set both, or neither.")
    return found if found and (found is named or found.size > 1) else None


def _port(found: Placement, env: Env) -> int:
    """Jobs that share a host get different ports, below the range that the system hands out itself."""
    job_id = found.job_id or slurm.job_id(env)
    return 20000 + zlib.crc32(job_id.encode()) % 9000 if job_id else 29500


def variables(found: Placement) -> dict[str, str]:
    """The placement in the form that torch and accelerate read."""
    values = {
        "RANK": found.rank,
        "WORLD_SIZE": found.size,
        "LOCAL_RANK": found.local_rank,
        "LOCAL_WORLD_SIZE": found.local_size,
        "MASTER_ADDR": found.master_addr,
        "MASTER_PORT": found.master_port,
    }
    return {name: str(value) for name, value in values.items() if value is not None}
