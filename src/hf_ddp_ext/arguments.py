"""Training arguments that find the launcher, choose the backend and start the process group."""

import copy
import dataclasses
import inspect
import math
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import SupportsIndex

import torch
import torch.distributed as dist
from accelerate.utils import is_hpu_available, is_mlu_available, is_musa_available, is_npu_available
from transformers import Seq2SeqTrainingArguments, TrainingArguments
from transformers.utils import is_torch_xla_available

from hf_ddp_ext.distributed import compat, start
from hf_ddp_ext.environments import accelerate, backend, detect, sagemaker
from hf_ddp_ext.errors import JoinError, SetupError
from hf_ddp_ext.log import nearest, say_once
from hf_ddp_ext.monitor.report import Report
from hf_ddp_ext.trainer.calls import job_for
from hf_ddp_ext.trainer.compat import contract
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.fields import DDPFields
from hf_ddp_ext.trials import trial_arguments

_A_YEAR_S = 365 * 24 * 3600


@dataclass(init=False, repr=False, eq=False)
class DDPArgumentsMixin(DDPFields):
    """Adds this package's set-up to any subclass of TrainingArguments. List it first among the bases.

    Building the arguments is collective when a launcher started several ranks and no process group exists yet: it
    returns when all ranks have joined.
    """

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        order = cls.__mro__
        if TrainingArguments in order and order.index(TrainingArguments) < order.index(DDPArgumentsMixin):
            raise TypeError(
                f"List the mixin first: class {cls.__name__}(DDPArgumentsMixin, {cls.__bases__[0].__name__})"
            )
        if not inspect.get_annotations(cls):
            dataclass(cls, repr=False)  # so that a class with no fields of its own needs no decorator

    def __post_init__(self) -> None:
        post_init(self, super().__post_init__)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """`torch.save` writes the class that this was mixed into, so training_args.bin loads without this package.

        Any other pickle, as for a spawned worker, keeps a user's subclass if another process can import it.
        """
        cls: type = type(self)
        caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        if (caller and caller.f_globals.get("__name__") == "torch.serialization") or not _is_importable_subclass(cls):
            cls = next(each for each in cls.__mro__ if not issubclass(each, DDPFields))
        return object.__new__, (cls,), vars(self)

    def __copy__(self) -> "DDPArgumentsMixin":
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    def __deepcopy__(self, memo: dict[int, object]) -> "DDPArgumentsMixin":
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone


class DDPTrainingArguments(DDPArgumentsMixin, TrainingArguments):
    """TrainingArguments for a script that runs unchanged as one process or as many."""


class DDPSeq2SeqTrainingArguments(DDPArgumentsMixin, Seq2SeqTrainingArguments):
    """Seq2SeqTrainingArguments for a script that runs unchanged as one process or as many."""


def _is_importable_subclass(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    if cls.__module__ == __name__ or not hasattr(module, "__file__"):
        return False
    with suppress(AttributeError):
        return attrgetter(cls.__qualname__)(module) is cls
    return False


def post_init(args: TrainingArguments, stock: Callable[[], None]) -> None:
    """Join the other ranks, and then call `stock`, which is the arguments' own `__post_init__`."""
    contract.refuse_old_version()
    _validate(args)
    try:
        requested = args.ddp_backend
        alone = not _set_up(args)
    except (SetupError, JoinError) as error:
        Report("start-up", str(error), "Correct this, and start the job again.").write(None, first=True)
        raise
    if alone:
        args.ddp_backend = None  # accelerate would look for a group
    with trial_arguments.keeping_global_batch(args), trial_arguments.noting_derived(args):
        stock()
    if alone:
        args.ddp_backend = requested
    else:
        job_for(args)


def _validate(args: TrainingArguments) -> None:
    for name, zero_allowed in (("ddp_hang_timeout", True), ("ddp_join_timeout", False)):
        value = getattr(args, name)
        if value is not None and not (isinstance(value, int | float) and (value > 0 or (zero_allowed and value == 0))):
            raise SetupError(
                f"{name} must be a number of seconds, {'0 or more' if zero_allowed else 'above 0'}, not {value!r}."
            )
    if args.ddp_hang_timeout == math.inf:
        args.ddp_hang_timeout = 0
    if args.ddp_join_timeout == math.inf:
        args.ddp_join_timeout = _A_YEAR_S
    if isinstance(given := args.ddp_presharded_data, str):
        args.ddp_presharded_data = {"true": True, "false": False, "1": True, "0": False}.get(
            given.strip().lower(), given
        )
    if args.ddp_presharded_data not in (True, False, None):
        raise SetupError(f"ddp_presharded_data must be True or False, not {given!r}.")
    if isinstance(args.ddp_may_differ, str):
        args.ddp_may_differ = args.ddp_may_differ.replace(",", " ").split()
    known = [each.name for each in dataclasses.fields(args)]
    for name in args.ddp_may_differ or ():
        if name not in known:
            raise SetupError(f"ddp_may_differ names {name!r}, which is no training argument.{nearest(name, known)}")


def _set_up(args: TrainingArguments) -> bool:
    """Start or adopt the process group. False if this process has no launcher and no group."""
    container = sagemaker.container(os.environ)
    if container and args.output_dir is None:
        args.output_dir = str(container.output_dir)
    if (container and container.smddp) or (is_torch_xla_available() and not args.use_cpu):
        return True  # both start their own groups
    use_cpu = args.use_cpu or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    for load_plug_in in (is_hpu_available, is_mlu_available, is_musa_available, is_npu_available):
        load_plug_in()  # torch knows of these accelerators only once their packages are imported
    accelerator = start.accelerator_type()
    if not (dist.is_available() and dist.is_initialized()):
        backend.choose(start.hardware(use_cpu), args.ddp_backend)  # refuse before anyone waits
        place = detect.detect(os.environ)
        if place is None:
            if warning := accelerate.ignored_request():
                say_once(warning)
            return False
        use_cpu = use_cpu or accelerator == "mps"  # no backend takes its tensors
        outlasts = (args.ddp_hang_timeout or 0) > args.ddp_timeout
        timeout = args.ddp_hang_timeout + 30 if outlasts else args.ddp_timeout
        join_limit = start.join_timeout(args.ddp_join_timeout)
        start.start_group(place, use_cpu, args.ddp_backend, timeout, join_limit, with_gloo=bool(args.fsdp))
    if dist.is_initialized():
        _follow_group(args, use_cpu or accelerator in (None, "mps"))
    return True


def _follow_group(args: TrainingArguments, on_cpu: bool) -> None:
    """Tell accelerate what it would otherwise get wrong: without these it trains unrelated copies."""
    in_use = compat.default_backend()
    if args.ddp_backend and args.ddp_backend not in in_use:
        say_once(f"ddp_backend={args.ddp_backend!r} has no effect: the process group that exists uses {in_use}.")
    args.ddp_backend = in_use if in_use == "gloo" or (in_use == "nccl" and not on_cpu) else None
    args.use_cpu = args.use_cpu or on_cpu
    start.export_existing_group()
    if not on_cpu and torch.cuda.is_available():
        local_rank = int(os.environ["LOCAL_RANK"])
        device = os.environ.get("ACCELERATE_TORCH_DEVICE", f"cuda:{local_rank % torch.cuda.device_count()}")
        if device != f"cuda:{local_rank}":  # accelerate would give DDP the local rank as its device all the same
            os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
            internals.use_own_device_in_barriers()
