from collections import namedtuple

import numpy as np
import pytest
import torch

import toys
from hf_ddp_ext import distributed_concat
from hf_ddp_ext.distributed import codec

Pair = namedtuple("Pair", "left right")


def test_scalars_containers_and_ragged_shapes(ranks):
    def body(rank):
        toys.arguments()
        scalars = distributed_concat((torch.tensor(rank), 0.1 * rank, rank == 1, 2**40 + rank, np.float32(rank), None))
        assert [None if part is None else part.tolist() for part in scalars] == [
            *([0, 1, 2], [0, 0.1, 0.2], [False, True, False]),
            *([2**40, 2**40 + 1, 2**40 + 2], [0, 1, 2], None),
        ]
        keys = ["a", "b"][:: -1 if rank else 1]
        nested = distributed_concat({key: [Pair(torch.full([rank], ord(key)), torch.empty(0, 5))] for key in keys})
        assert (
            list(nested) == keys and nested["b"][0].left.tolist() == [98] * 3 and nested["a"][0].right.shape == (0, 5)
        )
        cube = distributed_concat(torch.ones([(1, 1, 2), (0,), (1, 2, 1)][rank], dtype=torch.bfloat16))
        assert cube.dtype == torch.bfloat16 and cube.tolist() == [[[1, 1], [-100, -100]], [[1, -100], [1, -100]]]
        assert distributed_concat(torch.ones(1, rank), padding_index=7).tolist() == [[7, 7], [1, 7], [1, 1]]
        assert distributed_concat(torch.ones(1, rank, dtype=torch.bool))[0].tolist() == [False, False]
        assert distributed_concat(torch.arange(4)[::2] + 10 * rank, 3).tolist() == [0, 2, 10]
        return distributed_concat(torch.full([400_000 * rank], float(rank))).sum().item()

    assert ranks.agreed(body, 3) == 2_000_000


def test_disagreement_raises_on_every_rank_with_what_each_held(ranks):
    def body(rank):
        toys.arguments()
        for odd, usual, expected in (
            (torch.ones(1), torch.ones(1).long(), "ranks 0, 2 held torch.int64; rank 1 held torch.float32"),
            ({"b": 1}, {"a": 1}, "'a'.*'b'"),
            ([1, 2], [1], r"rank 1 held \[torch.int64, torch.int64\]"),
            (torch.ones(1, 1), torch.ones(1), r"dimensions.*rank 1 held torch.float32\[1, 1\]"),
            ("text", 1, "rank 1 held an object of type str"),
        ):
            with pytest.raises((ValueError, TypeError), match=expected):
                distributed_concat(odd if rank == 1 else usual)
        return distributed_concat(rank).tolist()

    assert ranks.agreed(body, 3) == [0, 1, 2]


def test_one_process_needs_no_group(ranks):
    assert ranks.agreed(lambda rank: distributed_concat({"n": 3})["n"].tolist(), 1) == [3]


def test_the_codec_is_exact():
    value = {1: (0.1 + 0.2, None, [True, "é"]), "map": {"tuple": float("inf")}, "set": {1}}
    assert codec.loads(codec.dumps(value)) == value
    assert b"pickle" not in codec.dumps([torch.ones(2), 1, (2.0, "x")])
