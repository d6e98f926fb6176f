"""Making what a script draws before it sets a seed, such as a split of its data, the same in all trials."""

import itertools
import pickle
import random
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from hf_ddp_ext.patching import apply_for_good

_SEED = 0


class Draws:
    """Notes whether the script has drawn from a generator that only we had seeded."""

    def __init__(self) -> None:
        self.were_unseeded = False
        self._states: dict[str, Callable[[], object]] = {
            "python": random.getstate,
            "numpy": lambda: pickle.dumps(np.random.get_state()),
            "torch": lambda: torch.get_rng_state().numpy().tobytes(),
        }
        self._ours = {name: state() for name, state in self._states.items()}
        self._generators = itertools.count()

    def seed(self, name: str, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        if name in self._ours:
            self.were_unseeded |= self._ours.pop(name) != self._states[name]()
        return original(*args, **kwargs)

    def seed_torch(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        return self.seed("torch", original, *args, **kwargs)

    def new_generator(self, original: Callable[..., object], seed: object = None) -> object:
        if seed is None:
            self.were_unseeded = True
            seed = [_SEED, next(self._generators)]
        return original(seed)


def seed_as_in_all_trials() -> Draws:
    random.seed(_SEED)
    np.random.seed(_SEED)
    torch.manual_seed(_SEED)
    draws = Draws()
    apply_for_good(random, "seed", partial(draws.seed, "python"))
    apply_for_good(np.random, "seed", partial(draws.seed, "numpy"))
    apply_for_good(np.random, "default_rng", draws.new_generator)
    apply_for_good(torch, "manual_seed", draws.seed_torch)
    return draws
