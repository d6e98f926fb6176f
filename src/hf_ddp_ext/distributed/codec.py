"""Values as bytes: JSON for the structure, raw memory for tensors, and a pickle only for what is neither."""

import json
import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

LARGE_BYTES = 64 << 10


def dumps(value: object, large: list[torch.Tensor] | None = None) -> bytes:
    """Encode a value. If `large` is given, large tensors are appended to it and only their shapes are encoded."""
    blobs: list[bytes | memoryview] = []
    size = 0

    def attach(data: bytes | memoryview) -> list[int]:
        nonlocal size
        blobs.append(data)
        size += len(data)
        return [size - len(data), size]

    def encode(item: object) -> object:
        if item is None or type(item) in (bool, int, float, str):
            return item
        if isinstance(item, np.number | np.bool_):
            return item.item()
        if type(item) is bytes:
            return {"bytes": attach(item)}
        if type(item) is list:
            return [encode(part) for part in item]
        if type(item) is tuple:
            return {"tuple": [encode(part) for part in item]}
        if isinstance(item, Mapping):
            pairs = [[encode(key), encode(part)] for key, part in item.items()]
            if type(item) is not dict:
                with suppress(pickle.PicklingError, AttributeError):  # a local class arrives as a dict
                    return {"mapping": [pairs, *attach(pickle.dumps(type(item)))]}
            return {"map": pairs}
        if isinstance(item, torch.Tensor) and item.layout == torch.strided:
            kind = [str(item.dtype).removeprefix("torch."), list(item.shape)]
            if large is not None and item.nbytes >= LARGE_BYTES:
                large.append(item.detach())
                return {"large": kind}
            flat = torch.empty(item.shape, dtype=item.dtype).copy_(item.detach()).view(-1)
            return {"tensor": [*kind, *attach(flat.view(torch.uint8).numpy().data)]}
        return {"pickle": attach(pickle.dumps(item))}

    text = json.dumps(encode(value), separators=(",", ":")).encode()
    return b"".join([len(text).to_bytes(8, "little"), text, *blobs])


def loads(
    data: bytes | memoryview, receive: Callable[[torch.Tensor], None] | None = None, device: torch.device | None = None
) -> Any:
    """Decode what `dumps` made. `receive` fills the large tensors in their order. Only those are made on `device`."""
    view = memoryview(data)
    end = 8 + int.from_bytes(view[:8], "little")
    blobs = view[end:]

    def decode(item: object) -> object:
        if isinstance(item, list):
            return [decode(part) for part in item]
        if not isinstance(item, dict):
            return item
        ((kind, body),) = item.items()
        if kind == "tuple":
            return tuple(map(decode, body))
        if kind == "map":
            return {decode(key): decode(part) for key, part in body}
        if kind == "mapping":
            plain = decode({"map": body[0]})
            with suppress(TypeError):  # such as a defaultdict
                return decode({"pickle": body[1:]})(plain)  # type: ignore[operator]
            return plain
        if kind == "bytes":
            return bytes(blobs[body[0] : body[1]])
        if kind == "pickle":
            return pickle.loads(blobs[body[0] : body[1]])
        dtype = getattr(torch, body[0])
        shape = body[1]
        if kind == "tensor" and body[2] != body[3]:
            return torch.frombuffer(bytearray(blobs[body[2] : body[3]]), dtype=dtype).reshape(shape)
        tensor = torch.empty(shape, dtype=dtype, device=device if kind == "large" else None)
        if kind == "large" and receive:
            receive(tensor)
        return tensor

    return decode(json.loads(bytes(view[8:end])))
