"""TRL's trainers and Sentence Transformers, with the callback and without, and searches over TRL's own fields."""

import datasets
import optuna
import pytest
import torch

import lab
import toys
from hf_ddp_ext import DDPArgumentsMixin, DDPCallback, optimize
from test_ecosystem import text
from toys import SGD, close_to, save_tiny, weights

SETTINGS = toys.DEFAULTS | SGD | {"use_cpu": True, "bf16": False, "max_steps": 3, "per_device_train_batch_size": 2}


def rows(kind, count):
    def row(n):
        good, bad = f" {text(n + 1)}", f" {text(n + 3)}"
        return {
            "SFT": {"text": f"{text(n)} {text(n + 2)}"},
            "KTO": {"prompt": text(n), "completion": good, "label": n % 3 > 0},
            "SentenceTransformer": {"anchor": text(n), "positive": good},
        }.get(kind, {"prompt": text(n), "chosen": good, "rejected": bad})

    return datasets.Dataset.from_list([row(n) for n in range(count)])


def build(kind, folder, stock=False, eval_rows=8, cached=False, **changes):
    import sentence_transformers as st
    import transformers
    import trl
    from sentence_transformers.sentence_transformer import losses

    base = st.SentenceTransformerTrainingArguments if kind == "SentenceTransformer" else getattr(trl, f"{kind}Config")
    config = (base if stock else type("Config", (DDPArgumentsMixin, base), {}))(**SETTINGS | changes)
    given = {"train_dataset": rows(kind, 36), "eval_dataset": rows(kind, eval_rows)}
    given |= {"args": config, "callbacks": [] if stock else [DDPCallback()]}
    transformers.set_seed(0)
    if kind == "SentenceTransformer":
        model = st.SentenceTransformer(folder, device="cpu")
        plain, caching = losses.MultipleNegativesRankingLoss, losses.CachedMultipleNegativesRankingLoss
        loss = caching(model, mini_batch_size=1) if cached else plain(model)
        return st.SentenceTransformerTrainer(model, loss=loss, **given)
    return getattr(trl, f"{kind}Trainer")(folder, **given)


@pytest.fixture
def folder(ranks):
    lab.need_modules("trl", "sentence_transformers")
    return save_tiny(toys.language_model(), ranks.folder / "tiny")


@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO", "Reward", "SentenceTransformer"])
@pytest.mark.long_cases("KTO|Reward")
def test_it_trains_as_in_stock_and_evaluates_any_number_of_rows(ranks, folder, kind):
    def body(rank):
        results = []
        for stock in (True, False):
            for accumulation in (1, 2):
                settings = {"gradient_accumulation_steps": accumulation, "per_device_eval_batch_size": 2}
                trainer = build(kind, folder, stock, **settings | toys.EVALUATING)
                trainer.train()
                results.append(weights(trainer.model))
        odd = build(kind, folder, eval_rows=7 + (kind == "KTO"), per_device_eval_batch_size=2 + 2 * (kind == "KTO"))
        return results, odd.evaluate()["eval_loss"]

    (stock_1, stock_2, ours_1, ours_2), loss = ranks.agreed(body, 3, deadline=300)
    assert ours_1 == close_to(stock_1) and ours_2 == close_to(stock_2) and ours_1 != close_to(ours_2)
    if kind != "KTO":  # its loss is taken against a mean over all ranks' rows
        alone = lambda rank: build(kind, folder, eval_rows=7, per_device_eval_batch_size=2).evaluate()["eval_loss"]  # noqa: E731
        assert loss == close_to(ranks.agreed(alone, 1, deadline=300))


def evaluate_policy(kind, folder, size, generations, stream=False):
    """Return the metrics of nine prompts whose mean reward is 4, and this rank's prompts in each round."""
    import trl

    def reward(number, **columns):
        rounds.append(number)
        return [float(each) for each in number]

    base = getattr(trl, f"{kind}Config")
    rounds = []
    settings = {"per_device_eval_batch_size": size, "num_generations": 2, "num_generations_eval": generations}
    config = type("Config", (DDPArgumentsMixin, base), {})(**SETTINGS | settings, max_completion_length=2)
    data = datasets.Dataset.from_list([{"prompt": text(n), "number": n} for n in range(9)])
    given = {"train_dataset": data, "eval_dataset": data.to_iterable_dataset() if stream else data}
    trainer = getattr(trl, f"{kind}Trainer")(folder, reward, config, callbacks=[DDPCallback()], **given)
    trainer.evaluate()
    return trainer.state.log_history[-1], rounds


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.long_cases("1|2")
def test_their_own_metrics_are_exact_or_else_stocks(ranks, folder, count):
    exact = {"SFT": ["mean_token_accuracy", "entropy"], "DPO": ["rewards/margins", "logps/chosen"]}
    exact["Reward"] = ["accuracy", "margin"]
    # Each is a batch size and a group size. On several ranks, some groups span batches.
    shapes = {1: [(4, 2)], 2: [(4, 2), (3, 2), (2, 4)], 3: [(4, 2), (2, 3), (4, 6)]}[count]

    def logged(kind, stock, size):
        trainer = build(kind, folder, stock, eval_rows=17, per_device_eval_batch_size=size)
        if kind == "DPO":  # its rewards are zero while the model equals the reference
            trainer.model.lm_head.weight.data *= 2
        trainer.evaluate()
        return trainer.state.log_history[-1]

    def body(rank):
        # In one batch of all rows, every rank has the truth.
        offline = {kind: [logged(kind, False, 3), logged(kind, True, 3), logged(kind, True, 17)] for kind in exact}
        policies = [("GRPO", *shape, stream) for shape in shapes for stream in (False, True)]
        policies.append(("RLOO", *shapes[-1], False))
        return offline, {(kind, *rest): evaluate_policy(kind, folder, *rest) for kind, *rest in policies}

    results = ranks.run(body, count, deadline=400)
    offline, policies = results[0]
    for kind, (ours, stock, truth) in offline.items():
        for name in ours.keys() - {"eval_loss"}:
            if name.removeprefix("eval_") in exact[kind]:
                assert ours[name] == close_to(truth[name], 1e-4), (kind, name)
            elif not name.endswith(("_time", "runtime", "_per_second")):
                assert abs(ours[name] - truth[name]) <= abs(stock[name] - truth[name]) + 1e-4, (kind, name)
    for case, (metrics, _) in policies.items():
        assert metrics["eval_reward"] == close_to(4), case
        generations = case[2]
        for batches in zip(*(own[case][1] for _, own in results), strict=True):
            prompts = [prompt for batch in batches for prompt in batch]
            assert prompts == [prompt for prompt in prompts[::generations] for _ in range(generations)], case


def test_sentence_transformers_evaluates_every_row_although_it_drops_the_last_batch_in_training(ranks, folder):
    def body(rank):
        trainer = build("SentenceTransformer", folder, per_device_eval_batch_size=2)
        seen = []
        assert trainer.args.dataloader_drop_last
        several = datasets.DatasetDict({"a": rows("SentenceTransformer", 7), "b": rows("SentenceTransformer", 3)})
        for data in (several["a"], several):
            seen.append(trainer.evaluation_loop(trainer.get_eval_dataloader(data), "Evaluation", True).num_samples)
        return seen

    assert ranks.agreed(body, 3, deadline=300) == [7, 10]


def test_a_cached_loss_trains_as_the_plain_one_does_in_stock(ranks, folder):
    def train(**changes):
        trainer = build("SentenceTransformer", folder, gradient_accumulation_steps=2, **changes)
        trainer.train()
        return weights(trainer.model)

    cached, plain = ranks.agreed(lambda rank: (train(cached=True), train(stock=True)), 3, deadline=300)
    assert cached == close_to(plain)


@pytest.mark.parametrize(
    ("kind", "grid"),
    [("DPO", {"beta": [0.1, 0.5], "loss_type": ["sigmoid", "ipo"]}), ("SFT", {"max_length": [3, 5, 9]})],
)
@pytest.mark.long_cases("SFT")
def test_a_search_over_fields_that_the_constructor_reads(ranks, folder, kind, grid):
    def score(values):
        trainer = build(kind, folder, **values | ({"loss_type": [values["loss_type"]]} if kind == "DPO" else {}))
        trainer.train()
        return trainer.evaluate()["eval_loss"]

    def body(rank):
        def objective(trial):
            return score({name: trial.suggest_categorical(name, values) for name, values in grid.items()})

        for size in (1, 2):
            study = optimize(objective, sampler=optuna.samplers.GridSampler(grid), ranks_per_trial=size)
            assert len({round(trial.value, 4) for trial in study.trials}) == len(study.trials) > 2
            assert score(study.best_params) == close_to(study.best_value)
        trainer = build(kind, folder)
        trainer.model_init = lambda: build(kind, folder).model
        name = next(iter(grid))
        with pytest.raises(ValueError, match=rf"'{name}'.*hf_ddp_ext\.optimize"):
            trainer.hyperparameter_search(
                lambda trial: {name: trial.suggest_categorical(name, grid[name])},
                compute_objective=lambda metrics: metrics["eval_loss"],
                n_trials=2,
            )

    ranks.run(body, deadline=300)


@pytest.mark.parametrize("given", [{}, {"steps_per_generation": 2}, {"generation_batch_size": 16}])
def test_grpo_with_stock_arguments_generates_alike_in_a_parallel_trial(ranks, folder, given):
    def objective(trial):
        import trl

        def reward(prompts, number, **columns):
            seen.extend([trainer.state.global_step, each] for each in number)
            return [float(each % 2) for each in range(len(number))]

        seen = []
        settings = {"max_steps": 4, "per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 2}
        data = datasets.Dataset.from_list([{"prompt": text(n), "number": n} for n in range(16)])
        trainer = trl.GRPOTrainer(folder, reward, trl.GRPOConfig(**SETTINGS | settings | given), train_dataset=data)
        trainer.train()
        everyones = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(everyones, seen)
        trial.set_user_attr("seen", sorted(each for own in everyones for each in own))
        return 0.0

    def body(rank):
        return [optimize(objective, 1, ranks_per_trial=size).trials[0].user_attrs["seen"] for size in (2, 1)]

    together, apart = ranks.agreed(body, deadline=300)
    assert together == apart and len(apart) == 32


def test_the_dpo_example(ranks, folder):
    def body(rank):
        from hpo import run_dpo

        study = run_dpo.main([f"--model_name_or_path={folder}", "--n_trials=3", "--ranks_per_trial=1"])
        return len(study.trials), study.best_trial.user_attrs["adapter"]

    count, adapter = ranks.agreed(body, deadline=300)
    assert count == 3 and (ranks.folder / adapter / "adapter_model.safetensors").is_file()
