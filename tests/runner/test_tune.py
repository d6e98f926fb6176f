"""`hf-ddp tune` and `hf-ddp compare` on whole scripts."""

import json
import os

import pytest

import sweeps
import toys
from sweeps import BUILD, command

BUILD = "\nSETTINGS |= {'per_device_eval_batch_size': 80}" + BUILD.replace("9, 500", "160, 500")
COUNTED = """
SETTINGS |= {"max_steps": 32, "learning_rate": %r}
%s
if trainer.is_world_process_zero():
    trainer.add_callback(toys.On(step_end=lambda *_: open("cache/steps", "a").write(".")))
trainer.train()
Path("result.json").write_text(json.dumps([args.learning_rate, trainer.evaluate()["eval_loss"]]))
"""


def tune(ranks, *flags, script=("train.py",), count=1, **options):
    output = command(ranks, ["tune", *flags, *script], count, **options)
    return output, sweeps.study(ranks, "hf-ddp-studies/train/study.log", "tune")


def result(ranks):
    return sweeps.result_of(ranks, "train")


def cost(ranks):
    return len((ranks.folder / "cache/steps").read_text()) / 32


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "count"), [(0.002, 1), (20.0, 1), (0.002, 2)])
@pytest.mark.long_cases("0.002-2")
def test_a_rate_that_is_100_times_off_is_mended_within_the_budget(ranks, rate, count):
    sweeps.write(ranks, COUNTED % (rate, BUILD))
    output, study = tune(ranks, "--ranks-per-trial=1", count=count)
    verdict = result(ranks)["verdict"]
    assert verdict["outcome"] == "better"
    assert verdict["sentence"] in output
    assert (spent := cost(ranks)) <= 12
    kept, loss = json.loads((ranks.folder / "result.json").read_text())
    assert 0.03 < kept < 0.7
    assert (kept, loss) == (result(ranks)["values"]["learning_rate"], toys.close_to(study.best_value))
    assert verdict["sentence"] in tune(ranks, "--ranks-per-trial=1", count=count)[0]
    assert cost(ranks) == spent
    further = output.partition("To search further: hf-ddp sweep ")[2].split()
    command(ranks, ["sweep", "--count=1", "--no-final-run", *further], count)
    first = sweeps.study(ranks, "hf-ddp-studies/tune-further/study.log", "tune-further").trials[0]
    assert (first.params, first.value) == ({"learning_rate": kept}, toys.close_to(loss))


FAILING = """
if args.learning_rate == %r and len(os.listdir("cache")) <= %d:
    trainer.add_callback(toys.at_step(2, lambda: (Path(f"cache/{os.getpid()}").touch(), 1 / 0)))
"""


@pytest.mark.slow
def test_a_baseline_that_cannot_run_gives_no_verdict_and_is_tried_again_by_the_next_command(ranks):
    sweeps.write(ranks, COUNTED % (0.2, BUILD + FAILING % (0.2, 2)))
    output, study = tune(ranks, "--budget=6", code=1)
    assert "there is no verdict" in output
    assert [trial.state.name for trial in study.trials] == ["FAIL", "FAIL"]
    assert not (ranks.folder / "result.json").exists()
    tune(ranks, "--budget=6")
    assert len(result(ranks)["sides"]["baseline"]["scores"]) >= 1


def test_a_training_that_learns_nothing_is_not_told_to_keep_its_values(ranks):
    sweeps.write(ranks, COUNTED % (0.01, BUILD + "trainer.compute_metrics = lambda outputs: {'accuracy': 0.5}"))
    output, _ = tune(ranks, "--budget=6", "--metric=accuracy", "--no-final-run")
    assert "No rate has learnt anything" in output
    assert "keep your values" not in output


OWN_OPTIMIZER = """
class Config:
    body_lr = 0.001
    head_lr = 0.002
UNUSED_LR = 0.001
class Trainer(Trainer):
    def create_optimizer(self, *unused):
        groups = [(self.model.first, Config.body_lr), (self.model.last, Config.head_lr)]
        self.optimizer = torch.optim.SGD([{"params": layer.parameters(), "lr": rate} for layer, rate in groups])
        return self.optimizer
"""


@pytest.mark.slow
def test_the_rates_of_an_optimizer_of_its_own_are_found_and_scaled_together(ranks):
    sweeps.write(ranks, OWN_OPTIMIZER, COUNTED % (0.5, BUILD))
    output, _ = tune(ranks, "--no-final-run")
    values = result(ranks)["values"]
    assert list(values) == ["Config.body_lr", "Config.head_lr"]
    assert values["Config.head_lr"] == pytest.approx(2 * values["Config.body_lr"], rel=0.01)
    assert f"To keep Config.head_lr={values['Config.head_lr']}, write it at train.py:" in output


def test_a_rate_that_cannot_be_found_can_be_named(ranks):
    script = "SCALE = 2\ntrainer.optimizer = torch.optim.SGD(trainer.model.parameters(), SCALE / 1000)"
    sweeps.write(ranks, COUNTED % (0.5, BUILD + script))
    assert "--rate" in command(ranks, ["tune", "--dry-run", "train.py"], 1, code=2)
    assert "--set SCALE=6.0 " in command(ranks, ["tune", "--dry-run", "--rate=SCALE", "train.py"], 1)


@pytest.mark.slow
def test_a_larger_budget_goes_to_the_length_where_the_user_wrote_it(ranks):
    script = "EPOCHS = 1\nSETTINGS |= {'max_steps': -1, 'num_train_epochs': EPOCHS, 'per_device_train_batch_size': 8}"
    sweeps.write(ranks, (COUNTED % (0.1, script + BUILD)))
    output, study = tune(ranks, "--budget=40", "--no-final-run")
    assert {"EPOCHS", "weight_decay"} < {name for each in study.trials for name in each.params}
    assert result(ranks)["values"]["EPOCHS"] > 1
    assert "weight_decay" not in result(ranks)["values"]
    assert "The search stopped because" in output
    assert 8 * cost(ranks) <= 40


@pytest.mark.slow
@pytest.mark.parametrize("words", [["tune"], ["sweep", "--seeds=2", "sweep.yaml"]], ids=["tune", "sweep"])
@pytest.mark.long_cases("sweep")
def test_a_timeout_leaves_room_for_the_verdict_and_the_final_run(ranks, words):
    slow = "trainer.add_callback(toys.On(step_end=lambda *_: time.sleep(0.05)))"
    sweeps.write(ranks, COUNTED % (0.002, BUILD + slow))
    (ranks.folder / "sweep.yaml").write_text("method: random\nparameters: {learning_rate: {min: 0.05, max: 0.2}}")
    command(ranks, [words[0], "--timeout=40s", "--study-dir=hf-ddp-studies/train", *words[1:], "train.py"], 1)
    assert result(ranks)["verdict"] is not None
    assert result(ranks)["final_score"] is not None


SEEDED = """
torch.manual_seed(0)
rows = toys.points(60)
order = %s
seen = []
model = toys.Regressor(seed=None, spy=lambda hidden, row: hidden.requires_grad and seen.extend(row.tolist()))
start = model.last.weight.sum().item()
data = [rows[index] for index in order[:24]], [rows[index] for index in order[24:]]
trainer = Trainer(model, TrainingArguments(**SETTINGS), None, *data)
trainer.add_callback(toys.On(train_end=lambda *_: print("DRAWN", json.dumps([start, seen[:24]]), "END")))
trainer.train()
"""


@pytest.mark.parametrize(("order", "heads"), [("list(range(60))", 2), ("torch.randperm(60).tolist()", 1)])
def test_a_fresh_seed_draws_a_new_head_and_order_but_never_moves_the_split(ranks, order, heads):
    sweeps.sweep_script(
        ranks, SEEDED % order, text=sweeps.grid({"learning_rate": [0.3]}), flags=["--seeds=1", "--no-final-run"]
    )
    logs = [path.read_text() for path in ranks.folder.glob(f"{sweeps.KEPT}/run-*/output.log")]
    drawn = [json.loads(log.partition("DRAWN")[2].partition("END")[0]) for log in logs]
    assert len(drawn) == 4
    assert len({start for start, _ in drawn}) == heads
    assert len({tuple(seen) for _, seen in drawn}) == 2
    assert len({frozenset(seen) for _, seen in drawn}) == 1


def compare(ranks, *words, **options):
    return command(ranks, ["compare", *words], 1, **options)


@pytest.mark.slow
def test_compare_fails_a_build_changes_no_file_and_goes_on(ranks):
    sweeps.write(ranks, COUNTED % (0.2, BUILD))
    before = sweeps.snapshot(ranks.folder)
    words = ["--expect=not-worse", "train.py", "--vs", "--set", "learning_rate=0.001"]
    assert "The second side is worse than the first" in compare(ranks, *words, code=3)
    assert sweeps.snapshot(ranks.folder) == before
    assert result(ranks)["command"] == "hf-ddp run train.py"
    spent = cost(ranks)
    compare(ranks, *words, code=3)
    assert cost(ranks) == spent
    assert "no clear difference" in compare(ranks, "--expect=not-worse", "train.py", "--vs", "--set=logging_steps=3")


@pytest.mark.slow
def test_compare_gives_each_side_its_own_rate(ranks):
    scaled = "for weight in trainer.model.parameters():\n    weight.register_hook(lambda gradient: 27 * gradient)"
    sweeps.write(ranks, COUNTED % (0.1, BUILD))
    sweeps.write(ranks, COUNTED % (0.1, BUILD + scaled), name="other.py")
    compare(ranks, "--tune", "train.py", "--vs", "other.py")
    sides = result(ranks)["sides"]
    assert 9 < sides["first"]["values"]["learning_rate"] / sides["second"]["values"]["learning_rate"] < 81


LANGUAGE = """
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained("tiny")
if IS_OTHER:
    from tokenizers import Tokenizer, models
    words = Tokenizer(models.WordLevel({str(n): n for n in range(20)}, "0"))
    tokenizer = type(tokenizer)(tokenizer_object=words)
data = toys.sentences(16, 0, "tokens"), toys.sentences(4, 16, "tokens")
Trainer(toys.language_model(), TrainingArguments(**SETTINGS), toys.collate, *data, processing_class=tokenizer).train()
"""


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (BUILD.replace("160, 500", "160, 500 + IS_OTHER * 50") + "trainer.train()", "other validation rows"),
        (LANGUAGE, "another tokenizer"),
    ],
    ids=["rows", "tokenizer"],
)
def test_compare_refuses_scores_that_cannot_be_compared(ranks, script, cause):
    toys.save_tiny(toys.language_model(), ranks.folder / "tiny")
    sweeps.write(ranks, "IS_OTHER = 0", script)
    assert cause in compare(ranks, "train.py", "--vs", "--set", "IS_OTHER=1", code=2)


@pytest.mark.parametrize("words", [["train.py"], ["train.py", "--vs"], ["--vs", "train.py"]])
def test_compare_needs_two_sides(ranks, words):
    assert "--vs" in compare(ranks, *words, code=2)
    assert "hf-ddp-studies" not in os.listdir(ranks.folder)
