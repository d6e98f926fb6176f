"""Inside a Ray Train worker: reports that wait for no other worker, and going on after Ray's restart.

`ray.train.report` is a barrier, and Ray's controller passes reports on only in complete rounds. So a report goes
straight to the controller's listeners instead, through private parts of Ray Train.
"""

import asyncio
import json
import re
import shutil
import sys
import tempfile
import uuid
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hf_ddp_ext.log import logger, say_once
from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.patching import Patcher

if TYPE_CHECKING:
    from transformers import Trainer

T = TypeVar("T")

TESTED = "ray 2.61"
_TAG_FILE = "hf_ddp_ext_ray.json"
_TAG_VERSION = 1

history: Any = None
"""A queue for every report, set in each worker by `hf_ddp_ext.ray.run`."""
_calls: "weakref.WeakKeyDictionary[object, dict[str, int]]" = weakref.WeakKeyDictionary()


def _context() -> Any:
    from ray.train.v2._internal.execution.context import get_train_context

    return get_train_context()


def in_worker() -> bool:
    try:
        return "ray.train" in sys.modules and _context() is not None
    except (ImportError, RuntimeError):
        return False


def node_types() -> list[tuple[str, dict[str, float], int]]:
    """What an autoscaler may add: each kind of node's name, resources and greatest number (-1 for no limit)."""
    from ray._private.state import state

    config = state.get_cluster_config()
    return [(group.name, dict(group.resources), group.max_count) for group in getattr(config, "node_group_configs", ())]


def report(metrics: dict[str, Any], checkpoint: Any = None) -> None:
    _deliver(metrics, checkpoint and _upload(checkpoint, _new_name()))


def report_logs(logs: dict[str, float], step: int) -> None:
    trial = jobs.current().position.trial
    _deliver(logs | {"step": step} | ({} if trial is None else {"trial": trial}), None)


def _new_name() -> str:
    return f"{_context().storage_context.make_default_checkpoint_dir_name()}_{uuid.uuid4().hex[:6]}"


def _upload(checkpoint: Any, name: str) -> Any:
    return _context().storage_context.persist_current_checkpoint(checkpoint, name)


def _deliver(metrics: dict[str, Any], stored: Any) -> None:
    import ray

    context = _context()
    rank = context.get_world_rank()
    size = context.get_world_size()
    metrics = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in metrics.items()}

    def tell_listeners(controller: Any) -> None:  # runs in the controller, which need not have this package
        from ray._private.worker import global_worker
        from ray._raylet import PythonFunctionDescriptor
        from ray.train.v2._internal.execution.training_report import _TrainingReport

        async def tell() -> None:
            by_rank = [metrics if each == rank else {} for each in range(size)]
            for listener in controller._report_handler._report_callbacks:
                listener.after_report(_TrainingReport(checkpoint=stored, metrics=metrics, validation=False), by_rank)

        # This is a thread beside the controller's event loop, and the listeners belong to that loop.
        loop, _ = global_worker.core_worker.get_event_loop(PythonFunctionDescriptor("", "", ""), "")
        asyncio.run_coroutine_threadsafe(tell(), loop).result()

    try:
        ray.get(context.controller_actor.__ray_call__.remote(tell_listeners))
    except (AttributeError, ImportError, TypeError) as error:
        raise RuntimeError(
            f"hf_ddp_ext cannot deliver reports with ray {ray.__version__}: a private part of Ray Train has changed "
            f"({error}). It works with {TESTED}."
        ) from error
    context.checkpoint = stored or context.checkpoint
    if history is not None:
        history.put((rank, metrics))


def _count(kind: str) -> int:
    """Which call of this kind it is in the training function. A restart counts from 0 again."""
    counts = _calls.setdefault(_context().execution_context.training_thread_runner, {})
    counts[kind] = counts.get(kind, -1) + 1
    return counts[kind]


def train(
    trainer: "Trainer",
    run: Callable[..., T],
    resume_from_checkpoint: object = None,
    trial: object = None,
    *args: object,
    **kw: object,
) -> T:
    """Report each checkpoint to Ray, and go on from Ray's after a restart. A trial's checkpoints are its study's."""
    if jobs.current().in_trial:
        return run(resume_from_checkpoint, trial, *args, **kw)
    call = _count("train")
    has_reporter = any(type(each).__name__ == "RayTrainReportCallback" for each in trainer.callback_handler.callbacks)
    with Patcher() as patcher:
        if not has_reporter:
            patcher.apply(trainer, "callback_handler.call_event", partial(_report_after_save, trainer, call))
        return run(_checkpoint_of(call, patcher) or resume_from_checkpoint, trial, *args, **kw)


def _report_after_save(
    trainer: "Trainer", call: int, original: Callable[..., T], event: str, *args: object, **kwargs: object
) -> T:
    control = original(event, *args, **kwargs)
    if event == "on_save":
        _report_checkpoint(trainer, call)
    return control


def _checkpoint_of(call: int, stack: ExitStack) -> str | None:
    """Ray's latest checkpoint, if this same call made it before the restart."""
    if (checkpoint := _context().get_checkpoint()) is None:
        return None
    folder = Path(stack.enter_context(checkpoint.as_directory()))
    if not (folder / _TAG_FILE).is_file() or json.loads((folder / _TAG_FILE).read_text())["call"] != call:
        return None
    if _context().get_world_rank() == 0:
        logger.info(f"Going on from Ray's checkpoint {checkpoint.path}.")
    return str(folder)


def _report_checkpoint(trainer: "Trainer", call: int) -> None:
    """Collective. Each rank uploads the files that only it has, and Ray hears of the checkpoint when it is whole."""
    from ray.train import Checkpoint

    group = jobs.current().group
    state = trainer.state
    folder = Path(trainer.args.output_dir, f"checkpoint-{state.global_step}")
    name = group.broadcast_object("the name of Ray's checkpoint", _new_name())
    with tempfile.TemporaryDirectory() as own:
        if group.rank == 0:
            _upload(Checkpoint.from_directory(folder), name)
            Path(own, _TAG_FILE).write_text(json.dumps({"version": _TAG_VERSION, "call": call}))
        else:
            for path in folder.rglob("*"):
                if path.is_file() and re.search(rf"_{group.rank}[._]", path.name):
                    target = Path(own, path.relative_to(folder))
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, target)
        stored = _upload(Checkpoint.from_directory(own), name)
    group.barrier("the upload of a checkpoint")
    if group.rank == 0:
        _deliver(
            {name: value for logs in state.log_history for name, value in logs.items()} | {"step": state.global_step},
            stored,
        )
    _context().checkpoint = stored


def keep_study(options: dict[str, Any]) -> None:
    """Give a search with no storage of its own one beside the run, so that a restart finishes the search."""
    storage = _context().storage_context
    number = _count("search")
    if options.get("study") is not None:
        return
    if options.get("storage") is not None:
        options.setdefault("load_if_exists", True)
    elif storage.storage_filesystem.type_name == "local":
        options |= {"storage": Path(storage.experiment_fs_path, f"study-{number}.log"), "load_if_exists": True}
        options.setdefault("max_trials", options.get("n_trials"))
    else:
        say_once("Ray's storage is not a file system, so a restart begins this search anew. Pass storage= a database.")


def report_best(runs: dict[str, object] | list[dict[str, object]]) -> None:
    if _context().get_world_rank() == 0:
        _deliver({"best_run": runs}, None)
