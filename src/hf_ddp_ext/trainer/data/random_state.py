"""The state of the random generators that data loading uses."""

import base64
import hashlib
import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Generator
from torch import device as Device


def state_of_device(device: Device) -> str | None:
    """Return the state of an accelerator's generator, as text."""
    module = torch.get_device_module(device)
    return module.get_rng_state(device).numpy().tobytes().hex() if hasattr(module, "get_rng_state") else None


def set_state_of_device(device: Device, state: str) -> None:
    torch.get_device_module(device).set_rng_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8), device)


@dataclass
class RandomState:
    """The state of Python's, NumPy's and torch's CPU generators."""

    python: tuple[Any, ...]
    numpy: tuple[Any, ...]
    torch: list[bytes]
    """The default generator's state, then those of the loader's own generators."""

    @classmethod
    def capture(cls, generators: Sequence[Generator] = ()) -> "RandomState":
        numpy = tuple(part.tobytes() if isinstance(part, np.ndarray) else part for part in np.random.get_state())
        states = [generator.get_state().numpy().tobytes() for generator in (torch.default_generator, *generators)]
        return cls(random.getstate(), numpy, states)

    def restore(self, generators: Sequence[Generator] = ()) -> None:
        random.setstate(self.python)
        kind, keys, place, has_gauss, gauss = self.numpy
        np.random.set_state((kind, np.frombuffer(keys, np.uint32), place, has_gauss, gauss))
        for generator, state in zip((torch.default_generator, *generators), self.torch, strict=False):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    @classmethod
    @contextmanager
    def preserved(cls, device: Device | None = None) -> Iterator[None]:
        """Put the state back on leaving, and that of the device's generator too."""
        before = cls.capture()
        on_device = device and state_of_device(device)
        try:
            yield
        finally:
            before.restore()
            if device and on_device:
                set_state_of_device(device, on_device)

    def digest(self) -> str:
        return hashlib.sha256(pickle.dumps((self.python, self.numpy, self.torch))).hexdigest()[:16]

    def to_json(self) -> dict[str, object]:
        numpy = [self.numpy[0], np.frombuffer(self.numpy[1], np.uint32).tolist(), *self.numpy[2:]]
        return {"python": self.python, "numpy": numpy, "torch": [base64.b64encode(s).decode() for s in self.torch]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RandomState":
        (version, words, gauss) = stored["python"]
        (kind, keys, *rest) = stored["numpy"]
        numpy = (kind, np.array(keys, np.uint32).tobytes(), *rest)
        return cls((version, tuple(words), gauss), numpy, [base64.b64decode(text) for text in stored["torch"]])
