"""A model's weights: a checkpoint gives back all that were trained.

Trainer's own saving and loading run as they are. This module adds what they would lose.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer import models
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.compat import weight_names

FORMAT_VERSION = 1
_FILE = "hf_ddp_ext_weights.pt"


def storable(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return a plain module's state as safetensors needs it: contiguous, and with tied weights apart."""
    state = model.state_dict()
    seen = set()
    for name, tensor in state.items():
        place = tensor.untyped_storage().data_ptr()
        state[name] = tensor.clone(memory_format=torch.contiguous_format) if place in seen else tensor.contiguous()
        seen.add(place)
    return state


def state_by_name(model: nn.Module) -> dict[str, Any]:
    """Return the model's own tensors, under names that do not depend on whether it is compiled."""
    return {_plain_name(name): value for name, value in model.state_dict(keep_vars=True).items()}


def load_state(model: nn.Module, state: Mapping[str, object]) -> None:
    """Load any part of what `state_by_name` returns."""
    names = {_plain_name(name): name for name in model.state_dict(keep_vars=True)}
    model.load_state_dict({names[name]: value for name, value in state.items()}, strict=False)


def _plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")


def trained_state(trainer: Trainer) -> dict[str, Any]:
    """Return the state with tied weights once. Under PEFT, leave out the frozen base, which `model_init` rebuilds."""
    model = trainer.model
    once = {
        id(value) if torch.is_tensor(value) else name: (name, value) for name, value in state_by_name(model).items()
    }
    state = dict(once.values())
    adapters = getattr(model, "peft_config", None)
    if not isinstance(adapters, Mapping):
        return state
    optimized = {id(each) for group in getattr(trainer.optimizer, "param_groups", ()) for each in group["params"]}
    buffers = {id(each) for each in model.buffers()}

    def is_kept(name: str, value: object) -> bool:
        is_trained = getattr(value, "requires_grad", False) or id(value) in optimized
        return is_trained or id(value) in buffers or not adapters.keys().isdisjoint(name.split("."))

    return {name: value for name, value in state.items() if is_kept(name, value)}


def save_beside_adapters(model: nn.Module, folder: Path) -> None:
    """Save what has been trained but would not come back from an adapter's file, such as a head that was unfrozen."""
    configs = getattr(model, "peft_config", None)
    if not (isinstance(configs, Mapping) and (hasattr(model, "get_base_model") or _has_inner_adapters(model))):
        return
    # Prompt learning saves the prompts, but not the encoder that makes them.
    reloaded = (
        set() if _has_inner_adapters(model) else {n for n, each in configs.items() if not each.is_prompt_learning}
    )
    trained = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    norms = [(name, module) for name, module in model.named_modules() if internals.is_batch_norm(module)]
    trained += [pair for name, module in norms for pair in module.named_buffers(name)]
    if tensors := {name: each.detach() for name, each in trained if reloaded.isdisjoint(name.split("."))}:
        torch.save({"version": FORMAT_VERSION, "tensors": tensors}, folder / _FILE)


class _RenamingLoader:
    """Gives a checkpoint's weights the names that they have in the model."""

    def __init__(self, model: nn.Module, checkpoint: str) -> None:
        self._model = model
        self._is_in_shards = any(Path(checkpoint).glob("*.index.json"))
        self.left_over: dict[str, torch.Tensor] = {}
        """The parts of one weight may lie in several shards, so these must wait until all have been read."""

    def load(
        self, original: Callable[..., object], saved: Mapping[str, torch.Tensor], *args: bool, **kw: bool
    ) -> object:
        if not self._is_in_shards:
            return original(weight_names.as_in_model(self._model, saved), *args, **kw)
        self.left_over |= {name: saved[name] for name in saved.keys() - self._model.state_dict().keys()}
        return original(saved, *args, **kw)


def load(trainer: Trainer, checkpoint: str, stock_load: Callable[[], None]) -> None:
    """Surround Trainer's loading of a checkpoint into its model."""
    model = trainer.model
    beside = Path(checkpoint, _FILE)
    loader = _RenamingLoader(model, checkpoint)
    is_users = models.overrides(trainer, "_load_from_checkpoint", "_load_best_model")
    if is_users or not (_has_inner_adapters(model) and beside.is_file()):  # stock would fail to find its weights
        with Patcher() as patcher:
            patcher.apply(model, "load_state_dict", loader.load)
            stock_load()
    if loader.left_over:
        model.load_state_dict(weight_names.as_in_model(model, loader.left_over), strict=False)
    if beside.is_file():
        saved = torch.load(beside, map_location="cpu", weights_only=True)
        if saved["version"] != FORMAT_VERSION:
            raise ValueError(
                f"{beside} has format {saved['version']}, and this release reads up to {FORMAT_VERSION}. Upgrade "
                "hf_ddp_ext."
            )
        model.load_state_dict(saved["tensors"], strict=False)


def load_named_adapters(model: nn.Module, checkpoint: str) -> None:
    """PEFT saves an adapter that is not called "default" in a subfolder, where Trainer looks only when it resumes."""
    for name in getattr(model, "peft_config", ()):
        if Path(checkpoint, name, "adapter_config.json").is_file():
            from peft import load_peft_weights, set_peft_model_state_dict

            set_peft_model_state_dict(model, load_peft_weights(str(Path(checkpoint, name)), "cpu"), name)


def _has_inner_adapters(model: nn.Module) -> bool:
    """Tell whether adapters were added by transformers' `add_adapter`, without PEFT's wrapper around the model."""
    return internals.has_loaded_adapters(model) and not hasattr(model, "get_base_model")
