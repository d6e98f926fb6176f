"""`distributed_concat`, on the group of the current job."""

from typing import Any

from hf_ddp_ext.distributed.ragged import all_gather_concat
from hf_ddp_ext.monitor import job as jobs


def distributed_concat(tensor: Any, num_total_examples: int | None = None, *, padding_index: float = -100) -> Any:
    """Join every rank's value along the first dimension, in rank order.

    All ranks must call it, and all get the same result. Without a process group it returns this process's value in
    the same form.

    Args:
        tensor: A tensor, array, number or bool, or tuples, lists and mappings of them, nested to any depth. A scalar
            counts as one row. None stays None.
        num_total_examples: Keep only this many rows of each result.
        padding_index: Fills the other dimensions where shapes differ. Bools are padded with False, and unsigned
            integers with 0 if this is negative.

    Raises:
        ValueError: On every rank, if structures, dtypes or numbers of dimensions differ.
    """
    return all_gather_concat(jobs.current().group, tensor, num_total_examples, padding_index)
