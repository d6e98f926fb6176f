"""What the trials of `sweep`, `tune` and `compare` are scored by."""

import re
from dataclasses import dataclass

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.search import goals

_IN_A_FILE = re.compile(r"(.+\.\w+):(.+)")


@dataclass
class Metric:
    """A metric's name and direction. Each is empty until the script has shown it, if the user gave none."""

    name: str = ""
    goal: str | None = None
    target: float | None = None

    @property
    def spellings(self) -> list[str]:
        """Trainer's names for it, the likeliest first. W&B calls `eval_loss` `eval/loss`, and `loss` `train/loss`."""
        if self.canonical_name == "loss":  # never train_loss, which is the mean of the whole training, or eval_loss
            return ["loss"]
        joined = self.name.replace("/", "_", 1)
        return list(dict.fromkeys([self.name, self.name.removeprefix("train/"), joined, f"eval_{self.name}"]))

    @property
    def canonical_name(self) -> str:
        """The same for W&B's spelling and Trainer's."""
        return self.name.removeprefix("train/").replace("/", "_", 1)

    @property
    def file_and_key(self) -> tuple[str, str] | None:
        """The parts of FILE:KEY, if the score is in a file that the script writes."""
        match = _IN_A_FILE.fullmatch(self.name)
        return (match[1], match[2]) if match else None

    @property
    def is_from_training(self) -> bool:
        return self.name == "loss" or self.name.startswith("train/")

    @property
    def may_be_of_validation(self) -> bool:
        is_of_other_data = self.canonical_name.startswith(("train_", "test_", "predict_"))
        return not (self.is_from_training or is_of_other_data or self.file_and_key)

    @property
    def sign(self) -> int:
        """The factor that makes a lower score the better one."""
        return -1 if self.goal == "maximize" else 1

    def settle_goal(self, declared: dict[str, bool], how_to_choose: str) -> bool:
        """Go by the rule of `goals.of_metric`, and return False if that knows no direction.

        `declared` says for which of its metrics the trainer has `greater_is_better`.
        """
        if self.goal:
            return True
        name = self.file_and_key[1] if self.file_and_key else self.name
        goal = goals.of_metric(name, next((declared[each] for each in self.spellings if each in declared), None))
        if goal.conflict:
            raise SetupError(f"{goal.conflict} {how_to_choose}")
        self.goal = "maximize" if goal.higher_is_better else "minimize"
        return goal.higher_is_better is not None

    def is_reached_by(self, score: float) -> bool:
        return self.target is not None and self.sign * score <= self.sign * self.target
