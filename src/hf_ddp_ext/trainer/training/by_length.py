"""Under the scheduler: running a padded batch as a few batches of like length, each padded to its own.

The loss and the gradient are those of the whole batch. Only the dropout masks and the rounding differ. It is done for
the models listed here, each of which a test shows to be blind to padding on the right.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import nn
from transformers import Trainer

from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer import models
from hf_ddp_ext.trainer.compat import graph
from hf_ddp_ext.trainer.data.batches import IGNORED_LABEL, BatchMeter, MicroBatch, has_one_row_each
from hf_ddp_ext.trainer.strategies import Strategy

_ENCODERS = ("albert", "bert", "camembert", "distilbert", "electra", "modernbert", "mpnet", "roberta", "xlm-roberta")
_DECODERS = ("gemma", "gemma2", "gpt2", "gpt_neox", "llama", "mistral", "opt", "phi", "qwen2", "qwen3")
BLIND_TO_PADDING = {
    "ForSequenceClassification": _ENCODERS,
    "ForTokenClassification": _ENCODERS,
    "ForMaskedLM": _ENCODERS,
    "ForCausalLM": _DECODERS,
    "LMHeadModel": _DECODERS,
    "ForConditionalGeneration": ("bart", "mt5", "t5"),
}
"""The model types, by the end of the class's name."""
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_TARGETS = ("labels", "decoder_input_ids")
# What one more forward and backward pass costs, in tokens. A GPU is idle unless a pass has thousands of them.
_PASS_COST = {"cpu": 32}
_PASS_COST_ON_A_DEVICE = 4096


def is_known_to_be_safe(strategy: Strategy) -> bool:
    trainer = strategy.trainer
    model = models.base_model(strategy.trainer)
    args = trainer.args
    config = getattr(model, "config", None)
    kinds = next((kinds for end, kinds in BLIND_TO_PADDING.items() if type(model).__name__.endswith(end)), ())
    if (
        strategy.is_sharded
        or getattr(config, "model_type", None) not in kinds
        or models.training_runs_user_code(trainer)
    ):
        return False
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
    follows_length = any(word in str(rope) for word in ("dynamic", "longrope")) or args.neftune_noise_alpha
    adapters = {each.peft_type for each in getattr(trainer.model, "peft_config", {}).values()}
    needs_fixed_shapes = args.torch_compile or getattr(args, "ddp_static_graph", None)
    return not (
        follows_length or needs_fixed_shapes or getattr(config, "is_causal", True) is False or adapters - {"LORA"}
    )


def cut(trainer: Trainer, batch: MicroBatch, meter: BatchMeter) -> list[MicroBatch]:
    """Return pieces with less padding, or the batch itself if that would not pay or is not known to be the same."""
    data = batch.data
    model = models.base_model(trainer)
    is_seq2seq = type(model).__name__.endswith("ForConditionalGeneration")
    if not (
        isinstance(data, Mapping) and {"input_ids", "attention_mask", "labels"} <= set(data) <= {*_INPUTS, *_TARGETS}
    ):
        return [batch]
    if not all(isinstance(each, torch.Tensor) and each.is_cpu for each in data.values()):
        return [batch]
    mask = data["attention_mask"]
    labels = data["labels"]
    if mask.dim() != 2 or not has_one_row_each(data, batch.rows) or labels.dim() > 2:
        return [batch]
    lengths = mask.ne(0).sum(1)
    if not (lengths.all() and torch.equal(mask.ne(0), torch.arange(mask.shape[1]) < lengths[:, None])):
        return [batch]
    by_token = labels.dim() == 2 and not type(model).__name__.endswith("ForSequenceClassification")
    ends = (labels.ne(IGNORED_LABEL) * torch.arange(1, labels.shape[1] + 1)).amax(1) if by_token else None
    if ends is not None and not is_seq2seq:
        lengths = torch.maximum(lengths, ends)  # padding that has a label counts in the loss
    order = lengths.argsort(stable=True)
    cost = _PASS_COST.get(trainer.args.device.type, _PASS_COST_ON_A_DEVICE)
    pieces = []
    for rows in order.split(sizes_of_pieces(lengths[order].tolist(), cost)):
        widths = dict.fromkeys(_INPUTS, int(lengths[rows].max()))
        if ends is not None:
            widths |= dict.fromkeys(_TARGETS, max(1, int(ends[rows].max())) if is_seq2seq else widths["input_ids"])
        part = {name: each[rows, : widths[name]] if name in widths else each[rows] for name, each in data.items()}
        pieces.append(meter.measure(part, len(rows)))
    return pieces if len(pieces) > 1 or pieces[0].data["input_ids"].shape != mask.shape else [batch]  # type: ignore[index]


def add_only_used_rows(model: nn.Module, patcher: Patcher) -> None:
    """Spare a later piece from building each embedding's gradient at the size of the whole table.

    Autograd adds a sparse gradient into the dense one that an earlier piece left, so the optimizer sees no change. On
    a GPU the order of that sum is not fixed, so it is done on the CPU only.
    """
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight.grad is not None and module.weight.is_cpu:
            patcher.set(module, "sparse", module.sparse or not graph.has_gradient_hooks(module.weight))


def sizes_of_pieces(lengths: Sequence[int], cost: int) -> list[int]:
    """Cut sorted lengths so that the padded tokens, and `cost` for each piece, are as few as can be."""
    ends = [end for end in range(1, len(lengths) + 1) if end == len(lengths) or lengths[end] > lengths[end - 1]]
    best: dict[int, tuple[int, list[int]]] = {0: (0, [])}
    for end in ends:
        best[end] = min(
            (tokens + cost + (end - start) * lengths[end - 1], [*sizes, end - start])
            for start, (tokens, sizes) in best.items()
        )
    return best[len(lengths)][1]
