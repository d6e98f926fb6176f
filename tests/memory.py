"""The memory that a rank holds after each trial of a long search."""

import gc

import torch

import toys
from hf_ddp_ext import optimize


def held():
    """Return the bytes in this rank's tensors, and the number of its modules."""
    getattr(torch.distributed.group.WORLD, "recent", []).clear()  # the stand-in for NCCL keeps its last tensors
    gc.collect()
    objects = gc.get_objects()
    plain = [each for each in objects if type(each) in (torch.Tensor, torch.nn.Parameter) and not each.is_meta]
    sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in plain}
    on_gpu = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
    return sum(sizes.values()) + on_gpu, sum(issubclass(type(each), torch.nn.Module) for each in objects)


def after_3_and_30_trials(way, build, model_init):
    """`build` takes a model or a `model_init`, and returns a trainer."""
    seen = []

    def note(trial):
        if trial.number in (3, 30):
            seen.append(held())
        return toys.rate_space(trial)

    def objective(trial):
        rate = note(trial)["learning_rate"]
        trainer = build(model_init(), learning_rate=rate)
        return trainer.train().training_loss

    if way == "optimize":
        optimize(objective, 31, direction="minimize")
    else:
        build(model_init).hyperparameter_search(note, n_trials=31)
    return seen
