"""After `hyperparameter_search`, the trainer holds the best trial's model, or says that it does not."""

import shutil

import pytest
import torch
import transformers

import toys
from toys import KEEPING_BEST, SGD, Regressor, close_to, searcher, sentences

RATES = [1e-4, 0.2, 1e-3, 1e-5]
STORED = {"storage": "study.log", "load_if_exists": True}


def rates(trial):
    return {"learning_rate": trial.suggest_float("learning_rate", *[RATES[trial.number]] * 2)}


def holds(trainer, best):
    return trainer.evaluate()["eval_loss"] == close_to(best.objective, 1e-6)


def wide(trial):
    return Regressor(trial.suggest_int("width", 3 + trial.number, 3 + trial.number) if trial else 2, norm=True)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"save_strategy": "steps", "save_steps": 4}, {"ranks_per_trial": 1}),
        ({"max_steps": 16}, {"scheduler": "halving", "ranks_per_trial": 1}),
        ({"metric_for_best_model": "loss", "save_strategy": "best"}, {"keep_checkpoints": "best"}),
    ],
)
def test_every_rank_holds_the_winner_and_one_copy_is_kept(ranks, settings, options):
    def body(rank):
        trainer = searcher(lambda: Regressor(seed=None), train=toys.points(48), **SGD | settings)
        best = trainer.hyperparameter_search(rates, n_trials=4, **options)
        assert holds(trainer, best) and trainer.args.learning_rate == toys.LR
        assert trainer.state.global_step == trainer.args.max_steps
        trainer.save_model("best")
        return best.run_id, toys.weights(trainer.model)

    winner, _ = ranks.agreed(body, 3)
    assert [path.parent.name for path in ranks.folder.rglob(".best-model")] == [f"run-{winner}"]
    assert torch.load(ranks.folder / "best/training_args.bin", weights_only=False).learning_rate == RATES[int(winner)]
    if "save_steps" in settings:
        assert len(list(ranks.folder.glob("out/run-*/checkpoint-4"))) == 4


def test_the_winner_comes_from_whichever_host_and_job_trained_it(ranks):
    def body(rank, trials):
        trainer = searcher(wide, output_dir=f"host-{rank}", **SGD)
        best = trainer.hyperparameter_search(rates, max_trials=trials, ranks_per_trial=1, **STORED)
        # BatchNorm's statistics are those of the trial, which had other batches than two ranks have.
        return best.run_id, holds(trainer, best), trainer.model.first.out_features

    for trials in (2, 4, 4):
        assert ranks.agreed(lambda rank, trials=trials: body(rank, trials)) == ("1", True, 4)


def test_with_peft_only_what_was_trained_is_kept(ranks):
    peft = pytest.importorskip("peft")

    def body(rank):
        def model_init(trial):
            config = peft.LoraConfig(r=trial.suggest_int("r", 1, 4) if trial else 1, task_type="SEQ_CLS")
            model = peft.get_peft_model(toys.classifier(), config)
            model.get_base_model().bert.pooler.requires_grad_(True)
            return model

        trainer = searcher(model_init, train=sentences(32), evaluation=sentences(7, 90), label_names=["labels"])
        return holds(trainer, trainer.hyperparameter_search(rates, n_trials=3, ranks_per_trial=1))

    assert ranks.agreed(body)
    [file] = ranks.folder.rglob("hf_ddp_ext_model.pt")
    names = " ".join(torch.load(file)["tensors"])
    assert "lora_A" in names and "pooler" in names and "embeddings" not in names


def test_searched_generation_settings_count_until_the_user_sets_one(ranks):
    def body(rank):
        widths, rows = [], sentences(8, 0, "target")

        def model_init():
            model = toys.translator()
            model.generation_config.min_length = 30
            return model

        options = {"compute_metrics": lambda outputs: widths.append(outputs.predictions.shape[1]) or {}}
        settings = {"predict_with_generate": True, "generation_max_length": 25, "max_steps": 2, "options": options}
        trainer = searcher(model_init, cls=transformers.Seq2SeqTrainer, train=rows, evaluation=rows, **settings)
        trainer.hyperparameter_search(lambda trial: {"generation_max_length": 29}, n_trials=1)
        trainer.evaluate()
        trainer.predict(rows)
        assert trainer.args.generation_max_length == 25
        trainer.args.generation_max_length = 27
        trainer.evaluate()
        return widths

    assert ranks.agreed(body) == [29, 29, 29, 27]


@pytest.mark.parametrize("settings", [{}, KEEPING_BEST], ids=["own copy", "checkpoint"])
def test_a_winner_whose_weights_are_gone_is_an_error_to_use(ranks, settings):
    def search():
        trainer = searcher(**SGD | settings)
        return trainer, trainer.hyperparameter_search(rates, max_trials=2, **STORED)

    def body(rank):
        trainer, best = search()
        for use in (trainer.evaluate, trainer.save_model, trainer.model, lambda: trainer.model.save_pretrained("x")):
            with pytest.raises(RuntimeError, match=r"trainer\.train\(trial=best\)"):
                use()
        trainer.train(trial=best)
        return best.run_id, holds(trainer, best)

    ranks.run(lambda rank: search() and None)
    shutil.rmtree(ranks.folder / "out/run-1")
    assert ranks.agreed(body) == ("1", True)


def test_a_best_checkpoint_of_another_shape_leaves_no_model_and_says_why(ranks):
    def search(width):
        trainer = searcher(lambda: Regressor(width), **SGD | KEEPING_BEST)
        return trainer, trainer.hyperparameter_search(rates, max_trials=2, allow_changes=True, **STORED).run_id

    def body(rank):
        trainer, best = search(width=7)
        with pytest.raises(RuntimeError, match=r"cannot be loaded into the model .* size mismatch"):
            trainer.evaluate()
        return best

    assert ranks.agreed(lambda rank: search(width=6)[1]) == ranks.agreed(body)


def test_setting_the_best_values_and_training_is_as_in_stock(ranks):
    def body(rank, searches):
        trainer = searcher(lambda: Regressor(seed=None, dropout=0.2), train=toys.points(48), stock=not searches)
        if searches:
            trainer.hyperparameter_search(lambda trial: rates(trial) | {"weight_decay": 0.5}, n_trials=2)
        trainer.args.learning_rate = 0.2
        trainer.train()
        trainer.save_model("again")
        return toys.weights(trainer.model)

    assert ranks.agreed(lambda rank: body(rank, False)) == close_to(ranks.agreed(lambda rank: body(rank, True)))
    assert torch.load(ranks.folder / "again/training_args.bin", weights_only=False).weight_decay == 0


def test_a_best_evaluation_between_checkpoints_is_saved_and_loaded(ranks):
    def body(rank):
        errors = iter([0.2, 0.5, 0.9, 0.0])
        options = {"compute_metrics": lambda outputs: {"error": next(errors)}}
        settings = KEEPING_BEST | {"save_steps": 4, "metric_for_best_model": "error", "greater_is_better": False}
        trainer = toys.trainer(options=options, **settings)
        trainer.train()
        return trainer.evaluate()["eval_loss"] == close_to(trainer.state.log_history[0]["eval_loss"], 1e-7)

    assert ranks.agreed(body)
