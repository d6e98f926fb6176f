"""Values as bytes: JSON for the structure, raw memory for tensors, and a pickle only for what is neither."""

import json
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def dumps(value: Any) -> bytes:
    blobs: list[Any] = []
    size = 0

    def attach(data: Any) -> list[int]:
        nonlocal size
        blobs.append(data)
        size += len(data)
        return [size - len(data), size]

    def encode(item: Any) -> Any:
        if item is None or type(item) in (bool, int, float, str):
            return item
        if isinstance(item, np.number | np.bool_):
            return item.item()
        if type(item) is list:
            return [encode(part) for part in item]
        if type(item) is tuple:
            return {"tuple": [encode(part) for part in item]}
        if isinstance(item, Mapping):
            return {"map": [[encode(key), encode(part)] for key, part in item.items()]}
        if isinstance(item, torch.Tensor) and item.layout == torch.strided:
            flat = torch.empty(item.shape, dtype=item.dtype).copy_(item.detach()).view(-1)
            span = attach(flat.view(torch.uint8).numpy().data)
            return {"tensor": [str(item.dtype).removeprefix("torch."), list(item.shape), *span]}
        return {"pickle": attach(pickle.dumps(item))}

    text = json.dumps(encode(value), separators=(",", ":")).encode()
    return b"".join([len(text).to_bytes(8, "little"), text, *blobs])


def loads(data: Any) -> Any:
    """The inverse of `dumps`, from any buffer. Tensors come back on the CPU, and mappings as dicts."""
    view = memoryview(data)
    end = 8 + int.from_bytes(view[:8], "little")
    blobs = view[end:]

    def decode(item: Any) -> Any:
        if isinstance(item, list):
            return [decode(part) for part in item]
        if not isinstance(item, dict):
            return item
        ((kind, body),) = item.items()
        if kind == "tuple":
            return tuple(map(decode, body))
        if kind == "map":
            return {decode(key): decode(part) for key, part in body}
        if kind == "pickle":
            return pickle.loads(blobs[body[0] : body[1]])
        dtype, shape, start, stop = body
        if start == stop:
            return torch.empty(shape, dtype=getattr(torch, dtype))
        return torch.frombuffer(bytearray(blobs[start:stop]), dtype=getattr(torch, dtype)).reshape(shape)

    return decode(json.loads(bytes(view[8:end])))
