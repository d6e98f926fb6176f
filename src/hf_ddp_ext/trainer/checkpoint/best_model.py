"""`load_best_model_at_end`: all ranks end with the best weights, or the log says which they hold."""

from collections.abc import Callable

from hf_ddp_ext.log import logger
from hf_ddp_ext.trainer.checkpoint import checkpoints, weights
from hf_ddp_ext.trainer.strategies import Strategy


def load(strategy: Strategy, stock_load: Callable[[], None]) -> bool:
    """Load the best checkpoint if this rank can see its weights, and return whether it could."""
    checkpoint = strategy.trainer.state.best_model_checkpoint
    if not checkpoints.has_weights(checkpoint):
        return False
    weights.load(strategy.trainer, checkpoint, stock_load)
    weights.load_named_adapters(strategy.trainer.model, checkpoint)
    return True


def share(strategy: Strategy, has_loaded: bool) -> None:
    """Collective: give all ranks the weights of the lowest rank that has loaded them."""
    state = strategy.trainer.state
    group = strategy.group
    held = state.best_model_checkpoint if has_loaded else None
    if not strategy.is_sharded:
        loaded = group.all_gather_object("the best checkpoint", held)
        held = next(filter(None, loaded), None)
        if held:
            state.best_model_checkpoint = state.best_model_checkpoint or held
            strategy.broadcast_weights(loaded.index(held))
    step = checkpoints.step_of(held) if held else state.global_step
    if group.rank == 0 and state.best_global_step not in (None, step) and step is not None:
        logger.warning(
            f"The best evaluation was at step {state.best_global_step}, but its checkpoint is missing or damaged, so "
            f"the model holds the weights of step {step}. Train again to get it back."
        )
