"""Kubeflow pods that run Python directly. Those that run torchrun are torchrun's."""

from dataclasses import replace

from hf_ddp_ext.environments.placement import Env, Placement, from_variables, number, quote
from hf_ddp_ext.errors import SetupError


def detect(env: Env) -> Placement | None:
    if "PET_NNODES" not in env or "LOCAL_RANK" in env:
        return None
    per_pod = env.get("PET_NPROC_PER_NODE", "")
    if (per_pod.isdigit() and int(per_pod) > 1) or not env["PET_NNODES"].isdigit():
        raise SetupError(
            f"{quote(env, 'PET_NNODES', 'PET_NPROC_PER_NODE')} needs a launcher in each pod, but Python was started "
            "directly. Make the pod's command `torchrun script.py` or `hf-ddp launch script.py`."
        )
    found = from_variables(env, "Kubeflow", "PET_NODE_RANK", "PET_NNODES", "", "")
    return found and replace(found, master_addr=env.get("PET_MASTER_ADDR"), master_port=number(env, "PET_MASTER_PORT"))
