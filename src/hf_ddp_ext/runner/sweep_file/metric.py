"""What a sweep's trials are scored by."""

from dataclasses import dataclass

from hf_ddp_ext.search import goals


@dataclass
class Metric:
    """The `metric` of a sweep file."""

    name: str = "eval_loss"
    goal: str | None = None
    """It is None until `settle_goal`, if the user gave none."""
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
    def is_from_training(self) -> bool:
        return self.name == "loss" or self.name.startswith("train/")

    @property
    def may_be_of_validation(self) -> bool:
        return not (self.is_from_training or self.canonical_name.startswith(("train_", "test_", "predict_")))

    def settle_goal(self, best_metric: tuple[str, bool] | None) -> None:
        """Go by the name, or else by the script's `metric_for_best_model` and `greater_is_better`."""
        higher = goals.by_name(self.name)
        if higher is None and best_metric and {best_metric[0], f"eval_{best_metric[0]}"} & set(self.spellings):
            higher = best_metric[1]
        self.goal = self.goal or ("maximize" if higher else "minimize")

    def is_reached_by(self, score: float) -> bool:
        return self.target is not None and (score <= self.target if self.goal == "minimize" else score >= self.target)
