"""Earlier homes of the exceptions and of `distributed_concat`, so that imports and pickles that name them work."""

import sys
from importlib import import_module
from types import ModuleType

_HOMES = {
    "bridge": "trainer.compat",
    "bridge.contract": "trainer.compat.contract",
    "cluster": "environments",
    "cluster.placement": "environments.placement",
    "sync": "distributed",
    "sync.join": "distributed.rendezvous",
    "watch": "monitor",
    "watch.concat": "concat",
    "watch.report": "monitor.report",
    "watch.signals": "monitor.signals",
}


class _Alias(ModuleType):
    """A module that imports its new home when a name is first asked of it."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(import_module(f"hf_ddp_ext.{_HOMES[self.__name__.partition('.')[2]]}"), name)


def register() -> None:
    for old in _HOMES:
        parent, _, name = f"hf_ddp_ext.{old}".rpartition(".")
        alias = sys.modules[f"hf_ddp_ext.{old}"] = _Alias(f"hf_ddp_ext.{old}")
        setattr(sys.modules[parent], name, alias)
