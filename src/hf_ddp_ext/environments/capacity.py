"""How many workers fit on a set of nodes. A worker cannot be split between two."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hf_ddp_ext.log import table

_NO_LIMIT = 1_000_000


@dataclass
class Node:
    """A node of a cluster, or a kind of node, with its resources."""

    name: str
    resources: Mapping[str, float]
    count: int = 1
    """Above 1, or -1 for no limit, for a kind of node that an autoscaler may add."""

    def room(self, worker: Mapping[str, float]) -> int:
        each = min(
            (int(self.resources.get(name, 0) / need + 1e-9) for name, need in worker.items() if need), default=_NO_LIMIT
        )
        return each * (_NO_LIMIT if self.count < 0 else self.count)


def room(nodes: Sequence[Node], worker: Mapping[str, float], strategy: str = "PACK") -> int:
    if strategy == "STRICT_PACK":  # all on one node
        return max((replace(node, count=1).room(worker) for node in nodes), default=0)
    if strategy == "STRICT_SPREAD":  # one on each
        return sum(min(node.room(worker), _NO_LIMIT if node.count < 0 else node.count) for node in nodes)
    return sum(node.room(worker) for node in nodes)


def describe(nodes: Sequence[Node], workers: int, worker: Mapping[str, float]) -> str:
    names = list(dict.fromkeys(["CPU", "GPU", *worker]))
    rows: list[list[object]] = [["", *names, "workers"]]
    rows.append(["asked for, each", *(f"{worker.get(name, 0):g}" for name in names), workers])
    rows += [[node.name, *(f"{node.resources.get(name, 0):g}" for name in names), node.room(worker)] for node in nodes]
    return table(rows)
