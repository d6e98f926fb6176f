"""RANK and WORLD_SIZE, as set by torchrun, torch.distributed.launch, accelerate, Ray Train or by hand."""

from hf_ddp_ext.environments.placement import Env, Placement, from_variables


def detect(env: Env) -> Placement | None:
    launcher = "torchrun" if is_elastic(env) else "environment variables"
    return from_variables(env, launcher, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def is_elastic(env: Env) -> bool:
    return "TORCHELASTIC_RUN_ID" in env


def agent_hosts_store(env: Env) -> bool:
    return env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def restarts(env: Env) -> str:
    return env.get("TORCHELASTIC_RESTART_COUNT", "0")
