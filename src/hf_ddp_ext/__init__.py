"""Hugging Face Trainer on several processes: no silent wait, and the same answer on any number of ranks."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hf_ddp_ext.arguments import DDPArgumentsMixin, DDPSeq2SeqTrainingArguments, DDPTrainingArguments
    from hf_ddp_ext.callback import DDPCallback, PruningCallback
    from hf_ddp_ext.concat import distributed_concat
    from hf_ddp_ext.optimization import optimize
    from hf_ddp_ext.tuning import tune

__all__ = [
    "DDPArgumentsMixin",
    "DDPCallback",
    "DDPSeq2SeqTrainingArguments",
    "DDPTrainingArguments",
    "PruningCallback",
    "distributed_concat",
    "optimize",
    "tune",
]

# Loaded on first use, so that the command line and data-loader workers do not pay for transformers.
_HOMES = {
    "DDPArgumentsMixin": "arguments",
    "DDPCallback": "callback",
    "DDPSeq2SeqTrainingArguments": "arguments",
    "DDPTrainingArguments": "arguments",
    "distributed_concat": "concat",
    "optimize": "optimization",
    "PruningCallback": "callback",
    "tune": "tuning",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
