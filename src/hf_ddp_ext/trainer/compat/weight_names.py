"""transformers 5 saves many models under the names of their original checkpoints, and Trainer does not convert back."""

import copy
from collections.abc import Mapping

import torch
import transformers
from torch import nn


def as_in_model(model: nn.Module, saved: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
    """Return saved weights under the model's own names and in its own shapes, as `from_pretrained` would."""
    if transformers.__version__.startswith("4.") or not isinstance(model, transformers.PreTrainedModel):
        return saved
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    own = model.state_dict()
    if saved.keys() <= own.keys():
        return saved
    rules = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    result: dict[str, torch.Tensor] = {}
    merges: dict[str, loading.WeightConverter] = {}
    for key in sorted(saved, key=loading.dot_natural_key):  # experts are stacked in this order
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own:
            result[key] = saved[key]
        elif pattern is None:
            result[name] = saved[key]
        else:
            if name not in merges:
                merges[name] = copy.deepcopy(next(each for each in converters if pattern in each.source_patterns))
            merges[name].add_tensor(name, key, pattern, saved[key])
    for name, merge in merges.items():
        merged = merge.convert(name, model=model, config=model.config)
        for target, value in (merged[0] if isinstance(merged, tuple) else merged).items():  # 5.0 returns a pair
            result[target] = value[0] if isinstance(value, list) else value
    return result
