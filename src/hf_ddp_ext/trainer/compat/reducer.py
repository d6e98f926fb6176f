"""Driving the reducer of DistributedDataParallel.

DDP prepares its reducer in forward, and from then on every parameter must get its gradient exactly once. We note that
request and prepare the reducer at backward instead, when the graph shows whether that will hold. If it will not, the
backward pass runs without the reducer, which is then fed the finished gradients. The collectives are the same either
way, so each rank can choose by itself.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer.compat import graph

CommHook = Callable[[object, dist.GradBucket], "torch.futures.Future[torch.Tensor]"]


class Reducer:
    """The reducer of one DDP wrapper."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self.wrapper = wrapper
        self._native: Any = wrapper.reducer

        self.parameters, sparse = wrapper._build_params_for_reducer()
        self.sparse = [parameter for parameter, is_sparse in zip(self.parameters, sparse, strict=True) if is_sparse]
        self.finds_unused = bool(wrapper.find_unused_parameters and not wrapper.static_graph)
        self.requests: list[object] = []
        """It gains an entry whenever DDP's forward would have prepared the reducer."""
        # These are all built-in callables, which torch.compile leaves alone.
        methods = {name: getattr(self._native, name) for name in dir(self._native) if not name.startswith("__")}
        methods |= {"prepare_for_backward": self.requests.append, "_rebuild_buckets": bool}
        self._recorder = SimpleNamespace(**methods)

    @staticmethod
    def wrapper_of(model: nn.Module) -> DistributedDataParallel | None:
        """Regional compilation makes a copy of the wrapper, and it is the copy that runs."""
        candidates = (model, getattr(model, "_orig_mod", None))
        return next((each for each in candidates if isinstance(each, DistributedDataParallel)), None)

    @classmethod
    def of(cls, model: nn.Module) -> "Reducer | None":
        wrapper = cls.wrapper_of(model)
        return None if wrapper is None else cls(wrapper)

    def silence_forward(self, patcher: Patcher) -> None:
        """Until `patcher` closes, DDP's forward starts no collective and only records its requests.

        Both get built-in callables, because torch.compile would trace into a function of ours.
        """
        patcher.set(self.wrapper, "reducer", self._recorder)
        patcher.set(self.wrapper, "will_sync_module_buffers", bool)
        patcher.callback(self.requests.clear)

    @property
    def has_hook(self) -> bool:
        return bool(self.wrapper._comm_hooks)

    def register(self, hook: Callable[..., object]) -> None:
        """Register a hook without DDP's checks, which were made for the user's. It fails if there is one already."""
        dist._register_comm_hook(self._native, None, hook)

    def intercept_hooks(self, take: Callable[[object, CommHook], None], patcher: Patcher) -> None:
        """Send hooks that are registered from now on to `take`, since a reducer accepts only one."""
        self._take_hook = take
        patcher.apply(self.wrapper, "register_comm_hook", self._register_hook)
        patcher.apply(self.wrapper, "_register_builtin_comm_hook", self._register_builtin)
        for name in ("register_comm_hook", "_register_builtin_comm_hook"):
            setattr(self.wrapper, name, _Uncopied(getattr(self.wrapper, name)))

    def _register_hook(self, original: object, state: object, hook: CommHook) -> None:
        self.wrapper._check_comm_hook(hook)
        self._take_hook(state, hook)

    def _register_builtin(self, original: object, kind: dist.BuiltinCommHookType) -> None:
        compresses = kind == dist.BuiltinCommHookType.FP16_COMPRESS
        self._take_hook(None, default_hooks.fp16_compress_hook if compresses else default_hooks.allreduce_hook)  # type: ignore[arg-type]

    def can_follow(self, roots: Sequence[torch.Tensor]) -> bool:
        """Tell whether backward from these tensors gives the reducer each gradient that it expects, once."""
        reached = set()
        for node in graph.nodes(roots):
            if graph.may_reenter(node):
                return False
            reached.add(id(getattr(node, "variable", None)))
        if reached.isdisjoint(map(id, self.parameters)):  # a hook may run the real passes, as with a cached loss
            return False
        return reached.issuperset(map(id, self.sparse if self.finds_unused else self.parameters))

    def prepare(self, roots: Sequence[torch.Tensor]) -> None:
        self._native.prepare_for_backward(list(roots) if self.finds_unused else [])

    def reduce_finished_gradients(self) -> None:
        """Collective: pass each `.grad` through the reducer, as if a backward pass had just produced it."""
        self.forget_usage()
        for parameter in self.sparse:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter).to_sparse(1)
        # The reducer marks by itself the parameters that it finds unused, as it does a frozen one.
        indices = [index for index, each in enumerate(self.parameters) if each.requires_grad or not self.finds_unused]

        def announce(gradient: torch.Tensor) -> None:
            for index in reversed(indices):
                self._native._autograd_hook(index)

        with torch.enable_grad():
            self.prepare([_Touch.apply(*self.parameters)])
            trigger = torch.zeros((), requires_grad=True)
            trigger.register_hook(announce)  # the reducer finishes in a callback of the autograd engine
            torch.autograd.grad(trigger * 1, trigger)

    def forget_usage(self) -> None:
        """Forget which parameters had a gradient, in passes whose gradients may since have been dropped."""
        if self.finds_unused:
            self._native._reset_state()

    def rebuild_buckets(self) -> None:
        """Collective after a reduction: let the reducer order its buckets by the first pass, which it does once."""
        self._native._rebuild_buckets()


class _Touch(torch.autograd.Function):
    """A graph that reaches the parameters, for the reducer to search. Its backward never runs."""

    @staticmethod
    def forward(ctx: object, *parameters: torch.Tensor) -> torch.Tensor:
        return torch.zeros(())


class _Uncopied:
    """A function stored on the wrapper, which must not stop the user from copying or pickling the wrapper."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *args: object, **kwargs: object) -> None:
        self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()
