"""A SageMaker training container: its hosts, interface and folders."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_ddp_ext.environments.placement import Env, Placement, number
from hf_ddp_ext.errors import SetupError

FAILURE_REASON_CHARS = 1024
_PORT = 7777


@dataclass(frozen=True)
class Container:
    """What SageMaker tells a training container about its job."""

    hosts: list[str]
    current_host: str
    master: str
    port: int
    interface: str | None
    base: Path
    failure_file: Path
    smddp: bool

    @property
    def output_dir(self) -> Path:
        """The folder that survives a spot interruption if the job has one, else the one uploaded at the end."""
        checkpoints = self.base / "checkpoints"
        return checkpoints if checkpoints.is_dir() else self.base / "model"


def container(env: Env) -> Container | None:
    """The toolkit's variables where they exist, else the file that the service itself provides."""
    base = Path(env["SM_INPUT_DIR"]).parent if "SM_INPUT_DIR" in env else Path(env.get("SAGEMAKER_BASE_DIR", "/opt/ml"))
    path = Path(env.get("SM_INPUT_CONFIG_DIR", base / "input" / "config")) / "resourceconfig.json"
    resources = _parse(str(path), path.read_text(encoding="utf-8")) if path.is_file() else {}
    hosts = _parse("SM_HOSTS", env["SM_HOSTS"]) if env.get("SM_HOSTS") else resources.get("hosts")
    if not hosts:
        return None
    training = _parse("SM_TRAINING_ENV", env.get("SM_TRAINING_ENV") or "{}")
    framework = _parse("SM_FRAMEWORK_PARAMS", env.get("SM_FRAMEWORK_PARAMS") or "{}")
    return Container(
        hosts=hosts,
        current_host=env.get("SM_CURRENT_HOST") or resources.get("current_host") or hosts[0],
        master=env.get("SM_MASTER_ADDR") or training.get("master_hostname") or hosts[0],
        port=number(env, "SM_MASTER_PORT") or _PORT,
        interface=env.get("SM_NETWORK_INTERFACE_NAME") or resources.get("network_interface_name"),
        base=base,
        failure_file=Path(env.get("SM_OUTPUT_DIR", base / "output")) / "failure",
        smddp=bool(framework.get("sagemaker_distributed_dataparallel_enabled")),
    )


def efa_variables(devices: Path = Path("/sys/class/infiniband")) -> dict[str, str]:
    """Return what NCCL needs to use an Elastic Fabric Adapter. The toolkit sets it only for its own launchers."""
    has_efa = any(driver.resolve().name == "efa" for driver in devices.glob("*/device/driver"))
    return {"FI_PROVIDER": "efa", "RDMAV_FORK_SAFE": "1"} if has_efa else {}


def detect(env: Env) -> Placement | None:
    """With no launcher, SageMaker starts one process on each host."""
    found = container(env)
    if found is None:
        return None
    order = sorted(found.hosts, key=lambda host: host != found.master)
    return Placement("SageMaker", order.index(found.current_host), len(order), 0, 1, quoted=f"SM_HOSTS={found.hosts}")


def _parse(source: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise SetupError(f"SageMaker's {source} is not JSON ({error}). Remove it if this is not SageMaker.") from None
