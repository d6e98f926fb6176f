"""Which rows a model has trained on and is scored on, and which model it is."""

import zlib
from contextlib import suppress

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, Trainer
from transformers.trainer_utils import has_length

from hf_ddp_ext.trainer.compat.loaders import Loader
from hf_ddp_ext.trials.checks import row_hashes
from hf_ddp_ext.trials.checks.row_hashes import Hashes, RowHashes
from hf_ddp_ext.trials.scoring.score_messages import Validation

_VALUES_OF_A_TENSOR = 64
_TOKENS_COMPARED = 2000


def count(data: Loader) -> int:
    """Return the number of rows in one data set or in a dict of them. A stream has none."""
    if isinstance(data, dict):
        return sum(map(count, data.values()))
    return len(data) if has_length(data) else 0


def read(data: Loader) -> RowHashes | None:
    """Hash a data set's rows. Of several data sets, the first stands for all."""
    return row_hashes.read(next(iter(data.values()), None) if isinstance(data, dict) else data)


def describe(data: Loader, hashes: RowHashes | None) -> Validation:
    found = Validation(count(data))
    if hashes and hashes.is_whole:
        plain = hashes.untokenized()
        found.columns = {name: row_hashes.total(column) for name, column in plain.items()}
        found.telling = [name for name, column in plain.items() if _mostly_differ(column)]
        found.exact = row_hashes.total(hashes.rows())
    return found


def has_seen(training: RowHashes | None, validation: RowHashes | None) -> bool:
    """Tell whether more than half of the validation rows are training rows. Rows that often repeat prove nothing."""
    if not (training and validation and training.columns.keys() & validation.columns.keys()):
        return False
    names = sorted(training.columns.keys() & validation.columns.keys())
    seen, scored = (
        RowHashes(each.count, {name: each.columns[name] for name in names}, set(), each.is_whole).rows()
        for each in (training, validation)
    )
    return _mostly_differ(scored) and _mostly_differ(seen) and bool(np.isin(scored, seen).mean() > 0.5)


def _mostly_differ(hashes: Hashes) -> bool:
    return len(np.unique(hashes)) > max(1, 0.8 * len(hashes))


def tokenizer_of(trainer: Trainer, hashes: RowHashes | None) -> str:
    """Return a digest of the tokenizer, or else the vocabulary's size, if the loss is one for each token."""
    if hashes is None or ("labels" in hashes.columns and "labels" not in hashes.tokens):
        return ""
    holders = (trainer.processing_class, getattr(trainer.data_collator, "tokenizer", None))
    tokenizer = next((each for each in holders if isinstance(each, PreTrainedTokenizerBase)), None)
    if tokenizer is None:
        return str(getattr(getattr(trainer.model, "config", None), "vocab_size", ""))
    tokens = tokenizer.convert_ids_to_tokens(list(range(min(_TOKENS_COMPARED, tokenizer.vocab_size))))
    return f"tokens {zlib.crc32(ascii(tokens).encode()):08x}"


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's own values of a tensor, which FSDP2 or ZeRO-3 may have sharded."""
    shard = getattr(tensor, "ds_tensor", tensor).detach()
    return shard.to_local() if hasattr(shard, "to_local") else shard


def weights_of(model: nn.Module) -> str:
    """Return a digest of a few values of each of this rank's weights."""
    digest = 0
    for parameter in model.parameters():
        with suppress(RuntimeError, ValueError, TypeError):  # it is lazy, offloaded or quantized
            values = local_part(parameter).flatten()
            digest = zlib.crc32(
                values[:: 1 + len(values) // _VALUES_OF_A_TENSOR].float().cpu().numpy().tobytes(), digest
            )
    return f"{digest:08x}"


def adapters_are_off(model: nn.Module) -> bool:
    return any(getattr(module, "disable_adapters", False) is True for module in model.modules())
