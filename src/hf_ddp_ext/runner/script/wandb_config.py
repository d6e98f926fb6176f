"""Standing in for the agent of Weights & Biases: values go into `wandb.config`, and no sweep server is asked."""

import inspect
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from types import ModuleType
from typing import Any

from hf_ddp_ext.patching import apply_for_good, when_imported
from hf_ddp_ext.runner.script import hooks
from hf_ddp_ext.runner.script.flags import Value

# W&B's own objects. It is not a dependency.
Run = Any
_LOGGERS = ("wandb.", "transformers.integrations", "accelerate.tracking", "hf_ddp_ext.")


class WandbConfig:
    """Puts the values into each run's config, and notes which of them the script reads, and what it logs."""

    def __init__(
        self,
        values: Mapping[str, Value],
        withheld: Collection[str],
        take: Callable[[str], bool],
        own: dict[str, object],
    ) -> None:
        self._values = values
        self._withheld = withheld
        self._take = take
        self._own = own
        self._defaults: set[str] = set()
        self.has_run = False
        self.is_muted = False
        """The script's runs go nowhere, because this run of it is no trial."""
        when_imported("wandb", self._patch)

    def _patch(self, wandb: ModuleType) -> None:
        self._wandb = wandb
        apply_for_good(wandb, "init", self.init)
        apply_for_good(wandb, "sweep", self.sweep)
        apply_for_good(wandb, "agent", self.agent)
        apply_for_good(wandb.sdk.wandb_config.Config, "__getitem__", self.read_one)
        apply_for_good(wandb.sdk.wandb_config.Config, "get", self.read_one)
        apply_for_good(wandb.sdk.wandb_config.Config, "as_dict", self.read_all)
        apply_for_good(wandb.sdk.wandb_config.Config, "items", self.read_all)
        apply_for_good(wandb.sdk.wandb_summary.SummaryDict, "__setitem__", self.set_summary)
        apply_for_good(wandb.sdk.wandb_summary.SummaryDict, "update", self.update_summary)

    def init(self, original: Callable[..., Run], *args: object, **kwargs: object) -> Run:
        run = original(*args, **kwargs | ({"mode": "disabled"} if self.is_muted else {}))
        self.has_run |= _is_from_script()
        self._defaults = defaults = set(run.config.keys())
        given = {
            name: value for name, value in self._values.items() if name not in self._withheld or name not in defaults
        }
        run.config.merge_locked(_nested(given), user="sweep", _allow_val_change=True)
        apply_for_good(run, "log", self.log)
        if self._wandb.run is run:
            vars(self._wandb)["log"] = run.log
        return run

    def sweep(self, original: object, *args: object, **kwargs: object) -> str:
        return "hf-ddp"

    def agent(
        self, original: object, sweep_id: object, function: Callable[[], object] | None = None, *_: object, **__: object
    ) -> None:
        if function is not None:
            function()
            self._wandb.finish()

    def read_one(self, original: Callable[..., object], config: Run, key: str, *args: object) -> object:
        value = original(config, key, *args)
        if _is_from_script():
            self._own.setdefault(key, value)
            self._note_read(lambda name: key in (name, name.partition(".")[0]))
        return value

    def read_all(self, original: Callable[[Run], Any], config: Run) -> object:
        items = original(config)
        if _is_from_script():
            self._own.update(dict(items) | self._own)
            # Printing the config reads it too, so only the names that the script knows count.
            self._note_read(lambda name: name in self._defaults)
        return items

    def _note_read(self, is_read: Callable[[str], bool]) -> None:
        for name in filter(is_read, self._values):
            self._take(name)

    def log(
        self, original: Callable[..., object], data: Mapping[str, object], *args: object, **kwargs: object
    ) -> object:
        self._note_logged(data)
        return original(data, *args, **kwargs)

    def set_summary(self, original: Callable[..., None], summary: Run, key: str, value: object) -> None:
        self._note_logged({key: value})
        original(summary, key, value)

    def update_summary(self, original: Callable[..., None], summary: Run, data: Mapping[str, object]) -> None:
        self._note_logged(data)
        original(summary, data)

    def _note_logged(self, data: Mapping[str, object]) -> None:
        """Pass on the numbers that the script logs. Those of Trainer's callback do not say which data they are for."""
        if _is_from_script() and isinstance(data, Mapping):
            names = [name for name, value in data.items() if isinstance(value, Real) or getattr(value, "ndim", 1) == 0]
            for listener in hooks.listeners:
                listener.meet_logged({name: float(data[name]) for name in names})  # type: ignore[arg-type]


def _is_from_script() -> bool:
    """Tell whether the script has made this call, directly or through W&B's own methods."""
    frame = inspect.currentframe()
    while frame and str(frame.f_globals.get("__name__")).startswith(("hf_ddp_ext.", "wandb.sdk.wandb_config")):
        frame = frame.f_back
    return frame is not None and not str(frame.f_globals.get("__name__")).startswith(_LOGGERS)


def _nested(values: Mapping[str, Value]) -> dict[str, Any]:
    """Return the values with each dotted name in two forms: as a key of its own, and as nested parameters."""
    result: dict[str, Any] = dict(values)
    for name, value in values.items():
        *parents, last = name.split(".")
        holder = result
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[last] = value
    return result
