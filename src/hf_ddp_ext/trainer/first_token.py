"""Under the scheduler: running a classifier's last layer only for the token that its head reads.

After the last attention, nothing mixes tokens, and the head of these models takes the first. What the layer computes
for the others reaches neither the loss nor the gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from transformers import Trainer

from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer import models

_LIKE_BERT = ("bert", "camembert", "electra", "roberta", "xlm-roberta")
AFTER_ATTENTION = dict.fromkeys(_LIKE_BERT, ("encoder.layer", "attention.output")) | {
    "distilbert": ("transformer.layer", "sa_layer_norm"),
    "mpnet": ("encoder.layer", "attention.LayerNorm"),
}
"""Each model type's list of layers, and the module through which all of a layer's states pass after attention."""


@contextmanager
def alone_in_last_layer(trainer: Trainer) -> Iterator[None]:
    """Use it only where no code of the user's runs. It must span the backward pass, which may repeat the forward."""
    model = models.base_model(trainer)
    config = trainer.model.config
    needs_all_tokens = config.output_hidden_states or config.chunk_size_feed_forward or config.output_attentions
    with Patcher() as patcher:
        is_classifier = type(model).__name__.endswith("ForSequenceClassification")
        if is_classifier and config.model_type in AFTER_ATTENTION and not needs_all_tokens:
            layers, name = AFTER_ATTENTION[config.model_type]
            *_, last = model.get_submodule(f"{model.base_model_prefix}.{layers}").children()
            patcher.wrap(last.get_submodule(name), "forward", _on_first_token)
        yield


def _on_first_token(forward: Callable[..., torch.Tensor], *states: torch.Tensor) -> torch.Tensor:
    return forward(*(each[:, :1] for each in states))
