"""What autograd's graph shows of a backward pass before it runs."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn


def nodes(roots: Sequence[torch.Tensor]) -> Iterator[Any]:
    """Yield each node once, the nearest first. That of a leaf has it as `variable`."""
    seen = {root.grad_fn for root in roots if root.grad_fn is not None}
    pending = deque(seen)
    while pending:
        yield (node := pending.popleft())
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)


def may_reenter(node: Any) -> bool:
    """Tell whether a custom function runs a backward pass of its own, as reentrant checkpointing does."""
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return False
    code = getattr(node._forward_cls.backward, "__code__", None)  # type: ignore[attr-defined]
    return "checkpoint" in node.name().lower() or (code is not None and "backward" in code.co_names)  # type: ignore[attr-defined]


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def ends_at_activations(roots: Sequence[torch.Tensor]) -> bool:
    """Tell whether a pass only finds the gradients of detached outputs, as the first pass of gradient caching does."""
    found = False
    for node in nodes(roots):
        leaf = getattr(node, "variable", None)
        if may_reenter(node) or isinstance(leaf, nn.Parameter) or (leaf is not None and has_gradient_hooks(leaf)):
            return False
        found |= leaf is not None and leaf.dim() > 0
    return found and not any(map(has_gradient_hooks, roots))
