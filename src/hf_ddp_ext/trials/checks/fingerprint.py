"""Digests of a trainer's data, model and arguments, which a later job can compare its own with."""

import dataclasses
import hashlib
import re
import sys
from collections.abc import Collection, Iterable

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel, Trainer, TrainingArguments
from transformers.trainer_utils import has_length

from hf_ddp_ext import masking
from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.search.study.digests import (
    BATCH,
    MODEL,
    RANKS,
    TRAINING,
    UNTOKENIZED,
    VALIDATION,
    VALUE,
    Digests,
    Named,
)
from hf_ddp_ext.trainer.compat import loaders
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.data.train_data import is_presharded
from hf_ddp_ext.trainer.training import merging, settings
from hf_ddp_ext.trials.checks import row_hashes

_SIGNS_OF_A_TENSOR = 1 << 16
_DECIDES_NO_SCORE = re.compile(
    r"(ddp|vllm|wandb|log|hub)_.*|.*_(num_proc|workers|port|host|url|timeout|dir|path|to_print)|steps_per_generation"
)
"""Among the fields that a subclass adds to the arguments, those that say where and how fast the work is done."""
_DECIDES_NO_OUTPUT = re.compile(
    r"(_|ds_).*|.*_token_id|.*name_or_path|.*dtype|training|use_cache|problem_type|transformers_version"
)
"""Attributes that are private or name a place, or that a training writes into a config which the trials share."""


def of_trainer(trainer: Trainer, group: Group) -> Named:
    """Collective: return the digests of the data and the model on rank 0, and nothing on the others."""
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
    """Return digests that stay the same in another order, container or padding. Of a stream there are none."""
    if isinstance(data, dict):
        return {"names": str(sorted(data))} | _labelled({name: of_data(trainer, part) for name, part in data.items()})
    if isinstance(data, torch.utils.data.IterableDataset) or not has_length(data):
        return {}
    found = {"rows": str(len(data))} | _of_held_labels(data)
    drops_columns = trainer.args.remove_unused_columns and not loaders.has_transform(data)
    pad = _pad_token(trainer)
    hashes = row_hashes.read(data, internals.used_columns(trainer) if drops_columns else None, pad)
    if hashes is None and drops_columns:  # the rows are no dicts, or the collator makes the model's inputs
        hashes = row_hashes.read(data, None, pad)
    # A sample differs with the order of the rows, so it proves nothing. The labels alone may be quick to read.
    if hashes and not hashes.is_whole and (type(data) is list or loaders.rows_of_table(data)):
        hashes = row_hashes.read(data, row_hashes.LABELS, pad)
    if hashes is None or not hashes.is_whole:
        return found
    padding = f" without the token {pad}" if pad and hashes.tokens else ""
    for name, column in hashes.columns.items():
        found[f"column {name}{padding if name in hashes.tokens else ''}"] = row_hashes.total(column)
    if plain := hashes.untokenized():
        rows = dataclasses.replace(hashes, columns=plain).rows()
        found[f"{len(plain)} {UNTOKENIZED}"] = row_hashes.total(rows)
    return found | {f"{len(hashes.columns)} columns of any name{padding}": row_hashes.total(hashes.rows())}


def _of_held_labels(data: loaders.Loader) -> Digests:
    """Return a digest of the labels that a data set holds in memory, which are quick to read where rows are not."""
    for name in row_hashes.LABELS:
        labels = getattr(data, name, ())
        if has_length(labels) and len(labels) == len(data) and (hashes := row_hashes.read(labels)):
            return {"held labels": row_hashes.total(hashes.rows())} if hashes.is_whole else {}
    return {}


def _pad_token(trainer: Trainer) -> int:
    holders = (trainer.processing_class, getattr(trainer.model, "config", None))
    tokens = (getattr(holder, "pad_token_id", None) for holder in holders)
    return next((token for token in tokens if isinstance(token, int)), 0)


def of_arguments(args: TrainingArguments, ranks: int, drawn: Collection[object] = ()) -> Named:
    """Return the arguments that the scores depend on, but for those that have one of the `drawn` values."""
    stock = {each.name for each in dataclasses.fields(TrainingArguments)}
    added = [each.name for each in dataclasses.fields(args) if each.name not in stock]
    names = [*settings.DECIDE_SCORES, *(name for name in added if not _DECIDES_NO_SCORE.fullmatch(name))]
    values = {name: getattr(args, name, None) for name in names}
    fixed = {name: each for name, each in values.items() if isinstance(each, str | int | float | None)}
    fixed = {name: each for name, each in fixed.items() if each not in drawn}
    rows = args.per_device_train_batch_size
    accumulation = merging.accumulation_on_all_ranks(args)
    if rows not in drawn and accumulation not in drawn:
        fixed |= {BATCH: rows * accumulation * (1 if args.accelerator_config.split_batches else ranks), RANKS: ranks}
    return {name: {VALUE: masking.mask_value(name, settings.show(value))} for name, value in fixed.items()}


def of_built_model(model: nn.Module) -> Digests:
    """Return a digest of what a trial's kept weights do not restore: layers, their settings, and a frozen base."""
    parts = []
    for name, module in model.named_modules():
        parts += [name, type(module).__name__, _settings_of(module)]
        if isinstance(config := vars(module).get("config"), PretrainedConfig):
            parts.append(_settings_of(config))
    if hasattr(model, "peft_config"):
        parts.append(_signs(each for each in model.parameters() if _is_whole(each) and not each.requires_grad))
    # Another version of a library builds the same model from other layers.
    libraries = ["torch", "transformers", *(["peft"] if hasattr(model, "peft_config") else [])]
    versions = [getattr(sys.modules.get(name), "__version__", "") for name in libraries]
    return {f"with {' '.join(versions)}": _digest(part.encode() for part in parts)}


def _settings_of(holder: object) -> str:
    def show(value: object) -> str:
        if isinstance(value, dict | tuple):
            return str([show(each) for each in (value.items() if isinstance(value, dict) else value)])
        return str(value if isinstance(value, str | int | float) else getattr(value, "__name__", ""))

    shown = {name: show(value) for name, value in vars(holder).items() if not _DECIDES_NO_OUTPUT.fullmatch(name)}
    return str(sorted((name, text) for name, text in shown.items() if text))


def _labelled(parts: dict[str, Digests]) -> Digests:
    return {f"{name}: {view}": digest for name, part in parts.items() for view, digest in part.items()}


def _of_model(trainer: Trainer) -> Digests:
    """Return digests of the layers, and of the weights where another job cannot have drawn them differently."""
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
    """Return the two largest weights but the embeddings, which may have new rows. A new pooler or head is smaller."""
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
    """Return a digest of the signs, which survive a change of precision, but no training."""
    samples = (each.detach().flatten()[:: 1 + each.numel() // _SIGNS_OF_A_TENSOR] for each in tensors)
    return _digest(each.signbit().cpu().numpy().tobytes() for each in samples)


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]
