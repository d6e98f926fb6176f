"""Values as overrides of a Hydra config."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

from hf_ddp_ext.patching import apply_for_good, when_imported
from hf_ddp_ext.runner.script.flags import Value

Waiting = Callable[[], Mapping[str, Value]]
# OmegaConf's DictConfig. Neither it nor Hydra is a dependency.
Config = Any


def watch(waiting: Waiting, take: Callable[[str], bool], own: dict[str, object], withheld: Collection[str]) -> None:
    """Once the script uses Hydra, override each of the `waiting` names that its config has."""
    overriding = partial(_compose, waiting, take, own, withheld)
    when_imported("hydra._internal.hydra", lambda module: apply_for_good(module.Hydra, "compose_config", overriding))


def _compose(
    waiting: Waiting,
    take: Callable[[str], bool],
    own: dict[str, object],
    withheld: Collection[str],
    original: Callable[..., Config],
    hydra: object,
    config_name: str | None,
    overrides: list[str],
    *args: object,
    **kwargs: object,
) -> Config:
    def compose(more: list[str]) -> Config:
        return original(hydra, config_name, [*overrides, *more], *args, **kwargs)

    plain = dict(_leaves(sys.modules["omegaconf"].OmegaConf.to_container(compose([]))))
    own |= {name: value for name, value in plain.items() if not name.startswith("hydra.")}
    ours = []
    for name, value in waiting().items():
        # A group, such as `model`, is a key too.
        if any(key == name or key.startswith(f"{name}.") for key in own):
            is_missing = name in withheld and own.get(name) == "???"
            if take(name) or is_missing:
                ours.append(f"{name}={_as_override(value)}")
    return compose(ours)


def _leaves(config: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _as_override(value: Value) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_override, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_as_override(part)}" for key, part in value.items()) + "}"
    if isinstance(value, str):
        return "'" + value.replace("'", "\\'") + "'"
    return "null" if value is None else str(value)
