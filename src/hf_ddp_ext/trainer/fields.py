"""The package's training arguments. `hf-ddp run` needs them while transformers is still being imported."""

from dataclasses import dataclass, field


@dataclass(init=False, repr=False, eq=False)
class DDPFields:
    """The fields that `DDPArgumentsMixin` adds."""

    ddp_hang_timeout: float | None = field(
        default=None,
        metadata={"help": "Seconds that ranks wait for one that makes no progress. Default: ddp_timeout. 0: no limit."},
    )
    ddp_join_timeout: float | None = field(
        default=None, metadata={"help": "Seconds to wait for all ranks at start-up. Default: 900."}
    )
    ddp_presharded_data: bool = field(
        default=False, metadata={"help": "Each rank was given its own training data, so do not split it again."}
    )
    ddp_may_differ: list[str] | None = field(
        default=None, metadata={"help": "Names of training arguments that differ between ranks on purpose."}
    )
