"""Training and searching on Ray Train, without its two endless waits."""

import dataclasses
import inspect
import os
import time
from collections.abc import Callable
from typing import Any, Literal

from hf_ddp_ext.distributed import compat
from hf_ddp_ext.environments import capacity, network
from hf_ddp_ext.log import logger
from hf_ddp_ext.ray import worker

try:
    import pandas
    import ray
    from ray.train import FailureConfig, Result, RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig, TorchTrainer
    from ray.util.queue import Queue
except ImportError as error:
    raise ImportError(
        'hf_ddp_ext.ray needs Ray Train. Install the extra: pip install "hf_ddp_ext[ray]", or ".[ray]" in a clone.'
    ) from error

_NOTE_EVERY_S = 10.0
_START_ATTEMPTS = 3


def run(
    train_func: Callable[..., Any],
    num_workers: int | Literal["auto"] = "auto",
    use_gpu: bool | Literal["auto"] = "auto",
    *,
    resources_per_worker: dict[str, float] | None = None,
    wait_timeout: float = 600,
    max_failures: int | None = None,
    **trainer_options: Any,
) -> Result:
    """Run `train_func` on each worker of a TorchTrainer, on the connected cluster or else a local Ray.

    Args:
        num_workers: "auto" is as many as fit the present nodes, less one CPU for Ray Data if there are `datasets`.
        use_gpu: "auto" uses GPUs if the cluster has any.
        wait_timeout: Seconds to wait for resources that are busy, or that an autoscaler may add.
        max_failures: How often Ray may restart the workers. Short for `run_config.failure_config.max_failures`.
        **trainer_options: For TorchTrainer, such as `train_loop_config`, `datasets` and `run_config`.

    Returns:
        Ray's result. `metrics_dataframe` has every report, and `metrics` the latest value of each metric.
    """
    nodes = _present_nodes()
    if use_gpu == "auto":
        use_gpu = bool((resources_per_worker or {}).get("GPU", any(node.resources.get("GPU") for node in nodes)))
    if num_workers == "auto":
        needs = _needs(ScalingConfig(use_gpu=use_gpu, resources_per_worker=resources_per_worker))
        num_workers = max(1, capacity.room(nodes, needs) - bool(trainer_options.get("datasets") and not use_gpu))
    if type(num_workers) is not int or num_workers < 1 or not isinstance(use_gpu, bool):
        raise ValueError(
            f'num_workers must be "auto" or 1 or more, and use_gpu "auto" or a bool; got {num_workers!r}, {use_gpu!r}.'
        )
    scaling = ScalingConfig(num_workers=num_workers, use_gpu=use_gpu, resources_per_worker=resources_per_worker)
    check_resources(scaling, wait_timeout)

    config = trainer_options.pop("run_config", None) or RunConfig()
    failures = config.failure_config or FailureConfig()
    if failures.controller_failure_limit < 0:  # Ray would try to start the workers for ever
        failures = dataclasses.replace(failures, controller_failure_limit=_START_ATTEMPTS)
    if max_failures is not None:
        failures = dataclasses.replace(failures, max_failures=max_failures)
    shares_gpu = 0 < _needs(scaling).get("GPU", 0) < 1  # which NCCL does not allow
    trainer_options.setdefault("torch_config", _RoutedTorchConfig(backend="gloo" if shares_gpu else None))
    # The reports must outlive any worker's node. Soft node affinity will not do: Ray often places the actor elsewhere.
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    history = Queue(actor_options={"num_cpus": 0, "label_selector": here})
    try:
        result = TorchTrainer(
            _recording(train_func, history),
            scaling_config=scaling,
            run_config=dataclasses.replace(config, failure_config=failures),
            **trainer_options,
        ).fit()
        reports = history.get_nowait_batch(history.qsize())
    finally:
        history.shutdown()
    if not reports:
        return result
    latest = {
        name: value for _, metrics in sorted(reports, key=lambda each: each[0] == 0) for name, value in metrics.items()
    }
    frame = pandas.DataFrame([{"world_rank": rank, **metrics} for rank, metrics in reports])
    return dataclasses.replace(result, metrics=(result.metrics or {}) | latest, metrics_dataframe=frame)


def check_resources(scaling_config: ScalingConfig, wait_timeout: float = 600) -> None:
    """Call this before `TorchTrainer.fit()`. It returns once the workers can be placed.

    Raises:
        ValueError: At once, with a table of the nodes, if they never can be.
        TimeoutError: If the resources are still busy, or not yet added, after `wait_timeout` seconds.
    """
    workers = scaling_config.min_workers
    needs = _needs(scaling_config)
    present = _present_nodes()
    possible = [
        capacity.Node(f"{name} (autoscaled, at most {'any number' if count < 0 else count})", resources, count)
        for name, resources, count in worker.node_types()
    ]
    largest = max(capacity.room(nodes, needs, scaling_config.placement_strategy) for nodes in (present, possible))
    layout = capacity.describe(present + possible, workers, needs)
    if workers > largest:
        advice = f"The largest request that fits is num_workers={largest}."
        raise ValueError(
            f"This cluster can never place {workers} workers:\n{layout}\n"
            + (advice if largest else "Not even one fits: lower resources_per_worker, or set use_gpu=False.")
        )
    # Holding the request open is also what makes an autoscaler act.
    request = ray.util.placement_group([needs] * workers, strategy=scaling_config.placement_strategy)
    began = time.monotonic()
    try:
        while not request.wait(max(1, min(_NOTE_EVERY_S, wait_timeout))):
            waited = time.monotonic() - began
            free = ", ".join(f"{ray.available_resources().get(name, 0):g} {name}" for name in needs)
            if waited >= wait_timeout:
                raise TimeoutError(
                    f"The resources for {workers} workers were still busy or not yet added after {waited:.0f} s (free "
                    f"now: {free}):\n{layout}\nEnd what holds them, ask for fewer, or raise wait_timeout."
                )
            logger.warning(
                f"Waiting for room for {workers} workers: {waited:.0f} of {wait_timeout:g} s; free now: {free}."
            )
    finally:
        ray.util.remove_placement_group(request)


def report(metrics: dict[str, Any], checkpoint: Any = None) -> None:
    """Like `ray.train.report`, but each worker may call it as often as it likes, and no other worker takes part.

    It returns when Ray's controller has the report. Ray's callbacks get one call for each report, with a list that
    has these metrics at this worker's rank and empty dicts elsewhere. A checkpoint must be whole by itself.
    """
    if not worker.in_worker():
        raise RuntimeError("hf_ddp_ext.ray.report works only inside a training function that Ray Train runs.")
    worker.report(metrics, checkpoint)


def _present_nodes() -> list[capacity.Node]:
    if not ray.is_initialized():
        ray.init()
    return [
        capacity.Node(f"node {node['NodeManagerAddress']}", node["Resources"]) for node in ray.nodes() if node["Alive"]
    ]


def _needs(scaling: ScalingConfig) -> dict[str, float]:
    default = {"GPU": 1.0} if scaling.use_gpu else {"CPU": 1.0}
    if scaling.accelerator_type:
        default[f"accelerator_type:{scaling.accelerator_type}"] = 0.001  # as Ray asks for it
    return {name: need for name, need in (default | (scaling.resources_per_worker or {})).items() if need}


def _recording(train_func: Callable[..., Any], history: Queue) -> Callable[[dict[str, Any]], Any]:
    parameters = inspect.signature(train_func).parameters.values()
    takes_config = any(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)

    def train(config: dict[str, Any]) -> Any:
        worker.history = history
        return train_func(config) if takes_config else train_func()

    return train


def _name_interface() -> None:
    compat.let_nccl_be_aborted()
    if interface := network.interface_with(ray.util.get_node_ip_address()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


class _RoutedBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    """Ray starts the process group, and gloo would use whatever the host's name resolves to, often loopback."""

    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        worker_group.execute(_name_interface)
        super().on_start(worker_group, backend_config)


class _RoutedTorchConfig(TorchConfig):
    """Ray's settings for torch, with the backend above."""

    @property
    def backend_cls(self) -> type:
        return _RoutedBackend
