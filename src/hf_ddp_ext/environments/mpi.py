"""Open MPI, MVAPICH2, and MPICH or Intel MPI. None of them names a master."""

import os
from dataclasses import replace

from hf_ddp_ext.environments.placement import Env, Placement, from_variables

_SUFFIXES = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
_FLAVOURS = {
    "Open MPI": [f"OMPI_COMM_WORLD_{suffix}" for suffix in _SUFFIXES],
    "MVAPICH2": [f"MV2_COMM_WORLD_{suffix}" for suffix in _SUFFIXES],
    "MPICH": ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
}


def detect(env: Env) -> Placement | None:
    for launcher, names in _FLAVOURS.items():
        if found := from_variables(env, launcher, *names):
            job_id = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid") or ""
            if not job_id and found.local_size == found.size:
                job_id = _launcher_pid()
            return replace(found, job_id=job_id)
    return None


def _launcher_pid() -> str:
    """The process that started all ranks of this host: the nearest ancestor that is not itself a rank."""
    import psutil

    ranks = {names[0] for names in _FLAVOURS.values()}
    try:
        return next(str(parent.pid) for parent in psutil.Process().parents() if not ranks & parent.environ().keys())
    except (psutil.Error, StopIteration):
        return str(os.getppid())
