"""The examples, on tiny models made here. The labs run them on real ones."""

import json

import pytest
import transformers

import toys
from toys import save_tiny


def hpo(words):
    def body(rank):
        from hpo import run_hpo

        return run_hpo.main(words)

    return body


def summarize(words):
    def body(rank):
        from run_summarization import run_summarization

        run_summarization.main(words)

    return body


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["--use_lora", "--ranks_per_trial", "1"]])
def test_hpo_writes_its_results_and_keeps_its_study(ranks, more):
    model = save_tiny(toys.classifier(), ranks.folder / "tiny")
    words = [
        "--model_name_or_path",
        model,
        "--output_dir",
        "mes résultats",
        "--n_trials",
        "3",
        "--max_steps",
        "3",
        *more,
    ]
    best, output = ranks.agreed(hpo(words)), ranks.folder / "mes résultats"
    assert json.loads((output / "best_run.json").read_text()) == {"version": 1, **best}
    assert ("lora_rank" in best["hyperparameters"]) == bool(more) and "world size 2" in ranks.output
    assert transformers.AutoModelForSequenceClassification.from_pretrained(output).config.id2label[0] == "alarms"
    assert "Finished, best first" in ranks.output and "Plotly.newPlot" in (output / "report.html").read_text("utf-8")
    assert ranks.agreed(hpo(words)) == best and "] Trial " not in ranks.output


def test_bad_data_on_one_rank_ends_all_before_any_model_loads(ranks):
    for rank, header in enumerate(["text,label", "words,label"]):
        (ranks.folder / f"{rank}.csv").write_text(f"{header}\na,x\nb,y\n")
    outcome = ranks.launch(lambda rank: hpo(["--train_file", f"{rank}.csv", "--model_name_or_path", "./absent"])(rank))
    assert outcome.codes == [2, 2] and "Traceback" not in outcome.output
    assert outcome.output.count("The columns found are 'words', 'label'") == 1


def test_unseen_labels_are_counted(tmp_path, capsys):
    from hpo import intents

    (tmp_path / "a.csv").write_text("text,label\na,x\nb,y\n")
    (tmp_path / "b.csv").write_text("text,label\na,x\nb,z\nc,z\n")
    options = intents.DataArguments(train_file=str(tmp_path / "a.csv"), validation_file=str(tmp_path / "b.csv"))
    assert intents.load(options, 0)[1:] == ([("a", "x")], ["x", "y"])
    assert "2 validation rows have a label unseen" in capsys.readouterr().out


def test_labels_that_look_alike_are_pointed_out(tmp_path, capsys):
    from hpo import intents

    (tmp_path / "a.csv").write_text("text,label\na,lights\nb,Lights.\nc,music\n")
    assert len(intents.load(intents.DataArguments(train_file=str(tmp_path / "a.csv")), 0)[2]) == 3
    assert "'Lights.' and 'lights'" in capsys.readouterr().out


@pytest.mark.slow
def test_summarization_trains_resumes_and_predicts_the_same_on_any_ranks(ranks):
    model, output = save_tiny(toys.translator(), ranks.folder / "tiny"), ranks.folder / "out"
    settings = {"model_name_or_path": model, "output_dir": "out", "max_target_length": 6, "report_to": "none"}
    settings |= {"do_train": True, "do_eval": True, "do_predict": True, "predict_with_generate": True, "max_steps": 2}
    (ranks.folder / "settings.json").write_text(json.dumps(settings))
    ranks.run(summarize(["settings.json"]))
    assert {"eval_rouge1", "eval_rougeLsum", "predict_rouge2", "train_loss"} <= json.loads(
        (output / "all_results.json").read_text()
    ).keys()
    ranks.run(
        summarize([word for name, value in (settings | {"max_steps": 4}).items() for word in (f"--{name}", str(value))])
    )
    assert "Going on from the last checkpoint" in ranks.output and (output / "checkpoint-4").is_dir()

    (ranks.folder / "test.csv").write_text("id,document\n" + "".join(f"{n},{'the door ' * n}\n" for n in range(7)))
    texts = []
    for count in (1, 3):
        words = ["--model_name_or_path=out", "--do_predict", "--test_file=test.csv", "--per_device_eval_batch_size=2"]
        ranks.run(summarize([*words, "--output_dir=texts", "--val_max_target_length=6", "--report_to=none"]), count)
        texts.append((ranks.folder / "texts" / "generated_predictions.txt").read_text())
    assert texts[0] == texts[1] and texts[0].count("\n") == 7


def test_a_sagemaker_job_asks_for_the_versions_that_the_project_supports(tmp_path):
    from run_summarization import launch_sagemaker

    asked = (launch_sagemaker.stage(tmp_path) / "requirements.txt").read_text().split()
    project = (launch_sagemaker.PROJECT / "pyproject.toml").read_text()
    assert [each for each in asked if f'"{each}"' not in project] == []
    assert any(each.startswith("optuna") for each in asked) and any(each.startswith("chardet") for each in asked)
