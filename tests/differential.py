"""Trains and evaluates random set-ups with and without the callback, and compares everything that a user can see.

    python tests/differential.py --count 500

Results must equal stock Trainer's, except under the faults of stock that `training_faults` and `evaluation_faults`
list. There the reference is one process on the same global batches.
"""

import copy
import dataclasses
import random
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from packaging.version import Version
from torch import nn

import toys
from harness import Ranks

LABELS = {"regressor": None, "moody": None, "tagger": "tokens", "ranker": "tokens", "bert": "class"}
LABELS |= {"llama": "tokens", "t5": "target"}
OVERRIDES = ["compute_loss", "gathering loss", "training_step", "clipping", "own backward", "self.model", "hook"]
OVERRIDES += ["prediction_step", "sampler", "no_sync"]
EVENTS = ["epoch_begin", "step_begin", "substep_end", "pre_optimizer_step", "step_end", "evaluate", "save", "epoch_end"]
VERSION = Version(transformers.__version__).release[:2]
IS_OLD = VERSION < (5, 2)


@dataclasses.dataclass
class Case:
    ranks: int
    model: str
    rows: int
    eval_rows: int
    data: str
    override: str | None
    settings: dict
    resume: bool
    is_random: bool = False

    def get(self, name, default=None):
        return self.settings.get(name, default)


def draw(seed):
    chance = random.Random(seed)
    pick, maybe = chance.choice, lambda odds: chance.random() < odds
    ranks, size, model = pick([1, 2, 2, 3]), pick([2, 3, 4]), pick(list(LABELS))
    data = pick(["indexed", "indexed", "indexed", "dispatched", "strided", "own loader"])
    settings = {"per_device_train_batch_size": size, "per_device_eval_batch_size": pick([2, 3])}
    settings |= {"gradient_accumulation_steps": pick([1, 1, 2, 3]), "max_grad_norm": pick([0, 0.5])}
    settings |= pick([{"optim": "sgd"}, {"optim": "adamw_torch", "adam_epsilon": 1e-2, "weight_decay": 0.1}])
    settings |= {"max_steps": pick([4, 7])} if data in ("dispatched", "strided") or maybe(0.4) else {"max_steps": -1}
    settings |= {
        "num_train_epochs": pick([1, 1.5, 2]),
        "eval_strategy": pick(["no", "steps", "epoch"]),
        "eval_steps": 2,
    }
    accelerator = {"dispatch_batches": False} if data == "strided" else {}
    accelerator |= {"use_seedable_sampler": False} if maybe(0.15) else {}
    settings |= {"accelerator_config": accelerator, "warmup_steps": pick([0, 2])}
    for odds, options in [
        (0.15, {"bf16": True}),
        (0.15, {"dataloader_drop_last": True}),
        (0.1, {"torch_compile": True, "torch_compile_backend": "eager"} if LABELS[model] is None else {}),
        (0.2, {"dataloader_num_workers": 1, "dataloader_persistent_workers": maybe(0.5)}),
        (0.15, {"ddp_find_unused_parameters": False}),
        (0.1, {"ddp_static_graph": True} if model != "moody" and VERSION >= (5, 6) else {}),
        (0.2, {"ddp_bucket_cap_mb": 0}),
        (0.1, {"auto_find_batch_size": True}),
        (0.1, {"average_tokens_across_devices": False}),
        (0.15, {"include_num_input_tokens_seen": "all"} if LABELS[model] else {}),
        (0.2, {"eval_accumulation_steps": 1}),
        (0.15, {"eval_do_concat_batches": False}),
        (0.15, {"batch_eval_metrics": True}),
        (0.1, {"eval_on_start": True} if settings["eval_strategy"] != "no" else {}),
        (0.25, ({"group_by_length": True} if IS_OLD else {"train_sampling_strategy": "group_by_length"})),
        (0.3, {toys.CHECKPOINTING: True, f"{toys.CHECKPOINTING}_kwargs": {"use_reentrant": maybe(0.5)}}),
    ]:
        is_for_text = any("group" in f"{name}{value}" for name, value in options.items())
        fits = not (is_for_text and (LABELS[model] is None or data != "indexed"))
        fits &= toys.CHECKPOINTING not in options or model in ("bert", "llama")
        fits &= not ("ddp_bucket_cap_mb" in options and settings.get("torch_compile"))  # torch refuses it
        settings |= options if maybe(odds) and fits else {}
    whole_steps = ranks * size * settings["gradient_accumulation_steps"]
    rows = whole_steps * pick([2, 3]) + (pick([1, size, size + 1]) if maybe(0.4) else 0)
    eval_rows = ranks * settings["per_device_eval_batch_size"] * 2 + (pick([1, 4]) if maybe(0.4) else 0)
    override = pick(OVERRIDES) if maybe(0.6) else None
    case = Case(ranks, model, rows, eval_rows, data, override, settings, resume=maybe(0.4))
    # Random numbers depend on the shapes of the batches, so they can be compared with stock's only.
    case.is_random = not training_faults(case) and not evaluation_faults(case) and maybe(0.7)
    if case.is_random and ranks > 1 and (is_grouped(case) or override == "sampler"):
        case.is_random = False  # stock's ranks would draw different orders, and lose rows
    return case


def is_grouped(case):
    return bool(case.get("group_by_length") or case.get("train_sampling_strategy"))


def training_faults(case):
    accumulation, size = case.get("gradient_accumulation_steps"), case.get("per_device_train_batch_size")
    parts, is_stream = case.ranks * accumulation, case.data in ("dispatched", "strided")
    has_rest = case.rows % (size * parts) != 0
    uses_count = case.model == "llama" and case.override not in ("compute_loss", "own backward", "self.model")
    is_ragged = LABELS[case.model] is not None
    checkpointing = case.get(f"{toys.CHECKPOINTING}_kwargs", {})
    faults = {
        "it divides by the accumulation steps twice": (5, 2) <= VERSION <= (5, 4) and accumulation > 1,
        "it multiplies a loss that ignores num_items_in_batch": case.model in ("bert", "t5") and parts > 1,
        "it gives batches with more tokens no more weight": case.model in ("tagger", "llama")
        and parts > 1
        and not (uses_count and case.get("average_tokens_across_devices", True)),
        "it gives a short batch as much weight as a full one": has_rest
        and parts > 1
        and (case.ranks == 1 or case.data != "indexed"),
        "it repeats or drops the end of a stream": is_stream and has_rest and parts > 1,
        "it cannot dispatch batches of different widths": case.data == "dispatched" and is_ragged and case.ranks > 1,
        "its reducer fails on unused parameters": case.model == "moody"
        and case.ranks > 1
        and (case.get("ddp_find_unused_parameters") is False),
        "its static graph fails with no_sync or unused output": case.get("ddp_static_graph")
        and case.ranks > 1
        and (accumulation > 1 or case.override == "no_sync"),
        "it does not average a loss that goes around the wrapper": case.override == "self.model" and case.ranks > 1,
        "its reducer fails on reentrant checkpoints": checkpointing.get("use_reentrant") and case.override == "no_sync",
    }
    return [name for name, applies in faults.items() if applies]


def evaluation_faults(case):
    rows = case.ranks * case.get("per_device_eval_batch_size")
    faults = {
        "it repeats or drops rows at the end, or gives them too much weight": case.eval_rows % rows != 0,
        "it returns length groups out of order": is_grouped(case),
    }
    return [name for name, applies in faults.items() if applies]


class Tagger(nn.Module):
    """A loss written by hand: a mean over tokens, or with `by_row` the mean over rows of each row's own mean."""

    main_input_name = "input_ids"

    def __init__(self, by_row, dropout):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.by_row = nn.Sequential(nn.Embedding(20, 6), nn.Dropout(dropout), nn.Linear(6, 20)), by_row

    def forward(self, input_ids, attention_mask, labels):
        logits = self.layers(input_ids)
        each = nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        loss = (each.sum(1) / attention_mask.sum(1)).mean() if self.by_row else each.sum() / attention_mask.sum()
        return {"loss": loss, "logits": logits}


class Moody(toys.Regressor):
    """It uses one layer for some rows only, and another never."""

    def __init__(self, dropout):
        super().__init__(dropout=dropout)
        self.rare, self.never = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x, labels, row):
        if (row % 7 == 0).any():
            x = x + (row % 7 == 0)[:, None] * self.rare(x)
        return super().forward(x, labels)


def build_model(case):
    dropout = 0.2 * case.is_random
    return {
        "regressor": lambda: toys.Regressor(dropout=dropout),
        "moody": lambda: Moody(dropout),
        "tagger": lambda: Tagger(False, dropout),
        "ranker": lambda: Tagger(True, dropout),
        "bert": lambda: toys.classifier(hidden_dropout_prob=dropout),
        "llama": toys.language_model,
        "t5": toys.translator,
    }[case.model]()


def examples(case, count, start=0):
    rows = toys.sentences(count, start, LABELS[case.model]) if LABELS[case.model] else toys.points(count, start)
    return [row | {"number": start + index} for index, row in enumerate(rows)]


def trainer_class(case, log):
    """A Trainer that notes which rows it learns from, with the case's override."""

    class Base(toys.Trainer):
        def _prepare_inputs(self, inputs):
            inputs = dict(super()._prepare_inputs(inputs))
            self.numbers = inputs.pop("number").tolist()
            if self.model.training:
                log["rows"].setdefault(self.state.global_step, []).append(self.numbers)
            return inputs

    def plain_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = (self.model if case.override == "self.model" else model)(**inputs)
        return (outputs["loss"], outputs) if return_outputs else outputs["loss"]

    def gathering_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.accelerator.gather(torch.tensor(self.numbers))
        return Base.compute_loss(self, model, inputs, return_outputs, num_items_in_batch)

    def clipping_step(self, *args, **kwargs):
        loss = Base.training_step(self, *args, **kwargs)
        if case.override == "clipping" and self.accelerator.sync_gradients:
            nn.utils.clip_grad_value_(self.model.parameters(), 0.05)
        return loss

    def own_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        with self.compute_loss_context_manager():
            loss = model(**self._prepare_inputs(inputs))["loss"] / self.current_gradient_accumulation_steps
        loss.backward()
        return loss.detach()

    def step_after_a_local_pass(self, model, inputs, num_items_in_batch=None):
        model.train()
        with self.accelerator.no_sync(model):
            (model(**{name: part for name, part in inputs.items() if name != "number"})["loss"] * 0).backward()
        return Base.training_step(self, model, inputs, num_items_in_batch)

    def own_sampler(self, *unused):
        class Shuffled(list):
            def __iter__(self):
                return iter(random.sample(range(len(self)), len(self)))

        return Shuffled(range(len(self.train_dataset)))

    methods = {
        "compute_loss": {"compute_loss": plain_loss},
        "self.model": {"compute_loss": plain_loss},
        "gathering loss": {"compute_loss": gathering_loss},
        "training_step": {"training_step": clipping_step},
        "clipping": {"training_step": clipping_step},
        "own backward": {"training_step": own_step},
        "no_sync": {"training_step": step_after_a_local_pass},
        "prediction_step": {"prediction_step": lambda self, *a, **k: Base.prediction_step(self, *a, **k)},
        "sampler": {"_get_train_sampler": own_sampler},
    }
    return type("Overriding", (Base,), methods.get(case.override, {}))


def run(rank, case, stock, resume=None, batches=None):
    """Train, evaluate and predict. With `batches` it is the one-process reference, on those lists of rows."""
    log = {"rows": {}, "events": [], "metrics": []}
    rows, eval_rows = examples(case, case.rows), examples(case, case.eval_rows, 500)

    def collate(items):
        batch = toys.collate([{name: part for name, part in item.items() if name != "number"} for item in items])
        if case.is_random and "x" in batch:
            batch["x"] = batch["x"] + 0.01 * (torch.rand(()) + random.random() + np.random.rand())
        return batch | {"number": torch.tensor([item["number"] for item in items])}

    def metrics(prediction, compute_result=None):
        labels = prediction.label_ids
        log["metrics"].append([len(part) for part in labels] if isinstance(labels, list) else len(labels))
        return {}

    cls, settings = trainer_class(case, log), copy.deepcopy(case.settings)
    settings |= {"logging_strategy": "steps", "logging_steps": 1, "remove_unused_columns": False}
    settings |= {"save_strategy": "steps", "save_steps": 2, "output_dir": f"out-{stock}-{bool(resume)}-{bool(batches)}"}
    loader = None
    if batches:
        loader = [collate([rows[number] for number in numbers]) for numbers in batches]
        settings |= {"gradient_accumulation_steps": 1, "max_steps": len(batches), "eval_strategy": "no"}
        settings |= {"eval_on_start": False, "per_device_eval_batch_size": 100, "dataloader_drop_last": False}
    elif case.data == "own loader":
        shard = rows[rank :: case.ranks]
        size, drop_last = case.get("per_device_train_batch_size"), case.get("dataloader_drop_last", False)
        loader = torch.utils.data.DataLoader(shard, size, shuffle=True, collate_fn=collate, drop_last=drop_last)
    if loader is not None:
        cls = type("OwnLoader", (cls,), {"get_train_dataloader": lambda self: loader})

    def register(state, control):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        if case.override == "hook" and hasattr(trainer.model_wrapped, "register_comm_hook"):
            trainer.model_wrapped.register_comm_hook(None, allreduce_hook)

    events = {name: lambda state, _, name=name: log["events"].append((name, state.global_step)) for name in EVENTS}
    trainer = toys.trainer(
        build_model(case),
        cls,
        [toys.On(train_begin=register, **events)],
        stock,
        {"data_collator": collate, "compute_metrics": metrics},
        toys.Stream(rows) if case.data in ("dispatched", "strided") else rows,
        eval_rows,
        **settings,
    )
    trainer.train(resume)
    state, history = trainer.state, trainer.state.log_history
    log |= {"weights": toys.weights(trainer.model), "step": state.global_step, "epoch": state.epoch}
    log |= {"losses": [entry["loss"] for entry in history if "loss" in entry], "tokens": state.num_input_tokens_seen}
    log["files"] = sorted(str(path) for path in Path(trainer.args.output_dir).rglob("*") if "hf_ddp" not in path.name)
    log["files"] = [name.partition("/")[2] for name in log["files"]] if rank == 0 else None
    if batches:  # one batch of all rows, in their order
        trainer._get_eval_sampler = lambda rows: torch.utils.data.SequentialSampler(rows)
    output = trainer.predict(eval_rows)
    log |= {"loss": output.metrics["test_loss"], "outputs": rows_of(case, output.predictions, eval_rows)}
    log["random"] = [torch.rand(()).item(), random.random(), np.random.rand()]
    return log


def rows_of(case, predictions, rows):
    """The first output of each row, without its padding."""
    parts = predictions if isinstance(predictions, list) else [predictions]
    found = [row for part in parts for row in (part[0] if isinstance(part, tuple) else part)]
    is_padded = LABELS[case.model] in ("tokens", "target")
    return [np.ravel(each[:1] if is_padded else each).tolist() for each in found]


def assert_close(name, got, expected, tolerance):
    got, expected = np.array(got, dtype=float), np.array(expected, dtype=float)
    assert got.shape == expected.shape, f"{name}: shape {got.shape}, not {expected.shape}"
    assert np.allclose(got, expected, rtol=tolerance, atol=tolerance), f"{name}: off by {abs(got - expected).max():.2g}"


def check(seed, folder, run=run):
    case, ranks = draw(seed), Ranks(folder)
    tolerance = 5e-2 if case.get("bf16") else 2e-4
    ours = ranks.run(lambda rank: run(rank, case, False), case.ranks)
    assert all(each["weights"] == ours[0]["weights"] for each in ours), "the ranks' weights differ"
    wrong_in_training, wrong_in_evaluation = training_faults(case), evaluation_faults(case)
    if not wrong_in_training:
        stock = ranks.run(lambda rank: run(rank, case, True), case.ranks)
        for got, expected in zip(ours, stock, strict=True):
            exact = ["rows", "events", "step", "tokens", "files"] + ["metrics", "random"] * (not wrong_in_evaluation)
            for name in exact:
                assert got[name] == expected[name], f"{name}: {got[name]}, where stock has {expected[name]}"
            # Stock's evaluation loss also gives batches with more tokens no more weight, and may be multiplied.
            loss = ["loss"] * (case.model in ("regressor", "moody", "ranker"))
            for name in ["weights", "losses", "epoch"] + ["outputs", *loss] * (not wrong_in_evaluation):
                assert_close(name, got[name], expected[name], tolerance)
    if not case.is_random and not (toys.COUNTS_FIRST_LABEL and case.model == "llama"):
        _compare_with_one_process(case, ranks, ours, tolerance)
    if case.resume and ours[0]["step"] > 2:
        _compare_resumed(case, ranks, ours, tolerance, bool(wrong_in_training))


def _compare_with_one_process(case, ranks, ours, tolerance):
    """Stand-ins come before a rank's real batches, and only data that is not shared out by accelerate needs them."""
    batches, seen = [], set()
    for step in range(ours[0]["step"]):
        numbers = [number for each in ours for batch in each["rows"][step] for number in batch]
        if case.data != "indexed":
            is_over = len(seen) == rows_in_epoch(case)
            seen = set() if is_over else seen
            numbers = sorted(set(numbers) - seen)
            seen |= set(numbers)
        batches.append(numbers)
    alone = dataclasses.replace(case, ranks=1)
    (expected,) = ranks.run(lambda rank: run(rank, alone, True, batches=batches), 1)
    names, slack = ("weights", "losses", "outputs", "loss"), {}
    if case.get("bf16"):
        # Batches of other shapes round differently. How far that can lead shows in one process's run in float32.
        exact = dataclasses.replace(alone, settings=alone.settings | {"bf16": False})
        (precise,) = ranks.run(lambda rank: run(rank, exact, True, batches=batches), 1)
        slack = {name: np.abs(np.subtract(precise[name], expected[name])).max(initial=0) for name in names}
    for name in names:
        limit = max(tolerance, 2 * slack.get(name, 0))
        assert_close(f"{name}, against one process", ours[0][name], expected[name], limit)


def rows_in_epoch(case):
    drops = case.get("dataloader_drop_last") and case.data == "own loader"  # Trainer ignores it for streams
    size = case.get("per_device_train_batch_size") if drops else 1
    shards = [len(range(rank, case.rows, case.ranks)) for rank in range(case.ranks)]
    return sum(count // size * size for count in (shards if case.data == "own loader" else [case.rows]))


def _compare_resumed(case, ranks, ours, tolerance, stock_is_wrong):
    resumed = ranks.run(lambda rank: run(rank, case, False, "out-False-False-False/checkpoint-2"), case.ranks)
    if not case.get("eval_on_start") or not case.is_random:  # that evaluation draws random numbers again
        assert_close("resumed weights", resumed[0]["weights"], ours[0]["weights"], tolerance / 100)
    if not stock_is_wrong and case.data == "indexed":  # stock counts a stream's epochs wrongly, and skips a short one
        both = []
        for stock in (False, True):
            shutil.rmtree(ranks.folder / f"out-{stock}-True-False", ignore_errors=True)
            both += ranks.run(
                lambda rank, s=stock: run(rank, case, s, "out-True-False-False/checkpoint-2"), case.ranks
            )[:1]
        assert both[0]["rows"] == both[1]["rows"], f"from stock's checkpoint: {both[0]['rows']}, {both[1]['rows']}"
        assert_close("weights from stock's checkpoint", both[0]["weights"], both[1]["weights"], tolerance)


if __name__ == "__main__":
    import differential  # so that the ranks find these functions by name
    from seeded import run_seeds

    run_seeds(differential, 500)
