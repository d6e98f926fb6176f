"""One run for each trial in Weights & Biases, MLflow and TensorBoard, however often the trial pauses."""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from hf_ddp_ext.patching import apply_for_good, when_imported
from hf_ddp_ext.search.messages import Order
from hf_ddp_ext.search.worker.shared_trial import SharedTrial

# The loggers' own objects. Neither library is a dependency.
Run = Any
FindRuns = Callable[[], "LoggerRuns | None"]


class LoggerRuns:
    """Opens a trial's runs again when it goes on, and ends them when it pauses or ends. Only its leader has any."""

    def __init__(self, trial: SharedTrial, order: Order, cleanup: ExitStack) -> None:
        self._trial = trial
        self._order = order
        self._cleanup = cleanup
        self._known = dict(order.runs)
        self._wandb_runs = 0
        self.mlflow_is_resumed = False

    def first_of(self, key: str, value: str) -> str:
        """Return what this trial used for `key` the first time, which is `value` if that is now."""
        if key not in self._known:
            self._known[key] = value
            if self._trial.is_leader:
                self._trial.note(runs=self._known)
        return self._known[key]

    def start_wandb(self, init: Callable[..., Run], *args: object, **kwargs: object) -> Run:
        before = sys.modules["wandb"].run
        if self._trial.is_leader and before is None and not (kwargs.get("id") or os.environ.get("WANDB_RUN_ID")):
            key = f"wandb {self._wandb_runs}"
            if key in self._known:
                kwargs["resume"] = "allow"
            kwargs["id"] = self.first_of(key, f"{self._order.token}{self._wandb_runs}")
            self._wandb_runs += 1
        run = init(*args, **kwargs)
        if run is not before:
            self._cleanup.callback(run.finish)
        return run

    def start_mlflow(self, start: Callable[..., Run], run_id: str | None = None, *args: object, **kw: object) -> Run:
        """Trainer ends its run with the training, and MLflow would begin another for a later evaluation."""
        is_users_choice = run_id or os.environ.get("MLFLOW_RUN_ID") or self._mlflow_is_open()
        if is_users_choice or not self._trial.is_leader:
            return start(run_id, *args, **kw)
        self.mlflow_is_resumed = "mlflow" in self._known
        run = start(self._known.get("mlflow"), *args, **kw)
        self.first_of("mlflow", run.info.run_id)
        self._cleanup.callback(self._end_mlflow)
        return run

    def _mlflow_is_open(self) -> bool:
        run = sys.modules["mlflow"].active_run()
        return run is not None and run.info.run_id == self._known.get("mlflow")

    def _end_mlflow(self) -> None:
        if self._mlflow_is_open():
            sys.modules["mlflow"].end_run()


@functools.cache
def watch_libraries(find: FindRuns) -> None:
    """`find` returns the runs of the trial in progress. Outside a trial the patches call straight through."""

    def patch_mlflow(module: ModuleType) -> None:
        apply_for_good(module, "start_run", functools.partial(_start_mlflow, find))
        apply_for_good(module, "tracking.fluent.start_run", functools.partial(_start_mlflow, find))
        apply_for_good(module, "log_params", functools.partial(_log_mlflow_params, find))

    when_imported("wandb", lambda module: apply_for_good(module, "init", functools.partial(_start_wandb, find)))
    when_imported("mlflow", patch_mlflow)


def _start_wandb(find: FindRuns, original: Callable[..., Run], *args: object, **kwargs: object) -> Run:
    runs = find()
    return runs.start_wandb(original, *args, **kwargs) if runs else original(*args, **kwargs)


def _start_mlflow(find: FindRuns, original: Callable[..., Run], *args: Any, **kwargs: Any) -> Run:
    runs = find()
    return runs.start_mlflow(original, *args, **kwargs) if runs else original(*args, **kwargs)


def _log_mlflow_params(
    find: FindRuns, original: Callable[..., object], params: dict[str, object], *args: object, **kwargs: object
) -> object:
    """MLflow refuses a second value for a parameter, and a trial that moves to more ranks has another batch size."""
    runs = find()
    if runs and runs.mlflow_is_resumed:
        mlflow = sys.modules["mlflow"]
        logged = mlflow.get_run(mlflow.active_run().info.run_id).data.params if mlflow.active_run() else {}
        params = {name: value for name, value in params.items() if name not in logged}
    return original(params, *args, **kwargs)
