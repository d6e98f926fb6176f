"""What a trainer trains on, in a form that a later job can compare its own with."""

import hashlib
from collections.abc import Iterable

import torch
from torch import nn
from transformers import PreTrainedModel, Trainer

from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.search.coordinator.changes import Digests
from hf_ddp_ext.trainer.compat import loaders
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.data.train_data import is_presharded
from hf_ddp_ext.trials.checks import data_digest

TRAINING = "the training data"
VALIDATION = "the validation data"
MODEL = "the model"
_SIGNS_OF_A_TENSOR = 1 << 16


def of_trainer(trainer: Trainer, group: Group) -> dict[str, Digests]:
    """Collective. Only rank 0 gets the result."""
    training = {}
    is_sharded = is_presharded(trainer)
    if group.rank == 0 or is_sharded:
        training = of_data(trainer, trainer.train_dataset)
    shards = group.all_gather_object("the fingerprint of the data", training if is_sharded else {})
    if group.rank:
        return {}
    if is_sharded:
        training = _labelled({f"shard {rank} of {group.size}": shard for rank, shard in enumerate(shards)})
    return {
        TRAINING: training,
        VALIDATION: of_data(trainer, trainer.eval_dataset),
        MODEL: _of_model(trainer),
    }


def of_data(trainer: Trainer, data: loaders.Loader) -> Digests:
    if isinstance(data, dict):
        return {"names": str(sorted(data))} | _labelled({name: of_data(trainer, part) for name, part in data.items()})
    drops_columns = trainer.args.remove_unused_columns and not loaders.has_transform(data)
    return data_digest.of_data(data, internals.used_columns(trainer) if drops_columns else None)


def _labelled(parts: dict[str, Digests]) -> Digests:
    return {f"{name}: {view}": digest for name, part in parts.items() for view, digest in part.items()}


def _of_model(trainer: Trainer) -> Digests:
    """Weights count only where they cannot be a random draw that another job makes differently."""
    model = getattr(trainer.model, "_orig_mod", trainer.model)
    pretrained = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    shapes = sorted(tuple(getattr(each, "ds_shape", each.shape)) for each in model.parameters() if _is_built(each))
    # The layers of transformers' own models change with its version and with the kind of attention.
    layers = pretrained[:1] or list(model.modules())
    digests = {"layers": _digest([repr([type(each).__name__ for each in layers]).encode(), repr(shapes).encode()])}
    if trainer.state.global_step:
        return digests
    # from_pretrained leaves a model in evaluation mode, and from_config, whose weights are random, does not.
    loaded = [each.base_model for each in pretrained if each.name_or_path and not each.training]
    if loaded and (weights := _largest_layers(loaded[0])):
        digests["pretrained weights"] = _signs(weights)
    elif not pretrained and trainer.model_init is not None and all(map(_is_whole, model.parameters())):
        digests[f"weights with seed {trainer.args.seed} and torch {torch.__version__}"] = _signs(model.parameters())
    return digests


def _largest_layers(model: nn.Module) -> list[nn.Parameter]:
    """Leave out embeddings, which may have been given new rows. What else is new, such as a pooler, is smaller."""
    embeddings = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    weights = [each for each in model.parameters() if id(each) not in embeddings]
    if not all(map(_is_whole, weights)):
        return []
    return sorted(weights, key=lambda each: -each.numel())[:2]


def _is_built(tensor: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor)


def _is_whole(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is nn.Parameter and not hasattr(tensor, "ds_id")
    return is_plain and tensor.is_floating_point() and not tensor.is_meta


def _signs(tensors: Iterable[torch.Tensor]) -> str:
    """Signs survive a change of precision, and any training changes some of them."""
    samples = (each.detach().flatten()[:: 1 + each.numel() // _SIGNS_OF_A_TENSOR] for each in tensors)
    return _digest(each.signbit().cpu().numpy().tobytes() for each in samples)


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]
