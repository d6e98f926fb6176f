"""Fine-tune, evaluate and run a summarization model, on as many ranks as the launcher starts.

hf-ddp launch --nproc-per-node 2 examples/run_summarization/run_summarization.py \\
    --do_train --do_eval --do_predict --predict_with_generate --output_dir out/summaries
"""

import os
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from datasets import Dataset
from rouge_score.rouge_scorer import RougeScorer
from transformers import DataCollatorForSeq2Seq, EvalPrediction, HfArgumentParser, Seq2SeqTrainer
from transformers.trainer_utils import get_last_checkpoint

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from common import data
from common.tables import Column, DataError
from hf_ddp_ext import DDPCallback, DDPSeq2SeqTrainingArguments, distributed_concat
from run_summarization.options import DataArguments, ModelArguments, RestartArguments

SHIPPED = Path(__file__).parent / "data"
ROUGE_KINDS = ["rouge1", "rouge2", "rougeL", "rougeLsum"]

Rows = list[tuple[str, ...]]


class Collator(DataCollatorForSeq2Seq):
    """For rows without summaries the stock one gives labels=None, which Seq2SeqTrainer takes for labels."""

    def __call__(self, features: list[dict[str, Any]], return_tensors: str | None = None) -> dict[str, Any]:
        return {name: part for name, part in super().__call__(features, return_tensors).items() if part is not None}


def parse(argv: list[str]) -> tuple[ModelArguments, DataArguments, Any, bool]:
    kinds = [ModelArguments, DataArguments, DDPSeq2SeqTrainingArguments]
    if not hasattr(DDPSeq2SeqTrainingArguments, "overwrite_output_dir"):
        kinds.append(RestartArguments)
    parser = HfArgumentParser(kinds)
    from_file = len(argv) == 1 and argv[0].endswith(".json")
    parsed = parser.parse_json_file(argv[0]) if from_file else parser.parse_args_into_dataclasses(argv)
    return parsed[0], parsed[1], parsed[2], parsed[-1].overwrite_output_dir


def read_splits(options: DataArguments, model: ModelArguments, args: Any) -> dict[str, Rows]:
    data.check_positive(options, "max_train_samples", "max_eval_samples", "max_predict_samples", "num_beams")
    limits = {
        "train": options.max_train_samples,
        "validation": options.max_eval_samples,
        "test": options.max_predict_samples,
    }
    needed = [name for name, do in zip(limits, (args.do_train, args.do_eval, args.do_predict), strict=True) if do]
    if not needed:
        raise DataError("There is nothing to do. Pass --do_train, --do_eval or --do_predict.")
    sources: Any = {name: path for name in limits if (path := getattr(options, f"{name}_file"))}
    if options.dataset_name and sources:
        raise DataError("Give --dataset_name or files, not both.")
    if options.dataset_name:
        hub = {"cache_dir": model.cache_dir, "token": model.token}
        sources = data.load_splits(options.dataset_name, options.dataset_config_name, **hub)
    else:
        sources |= {name: path for name in limits if name not in sources and (path := data.channel_file(name))}
        sources = sources or {name: SHIPPED / f"{name}.jsonl" for name in limits}
    texts = [options.text_column] if options.text_column else ["dialogue", "document", "article", "text"]
    summaries = [options.summary_column] if options.summary_column else ["summary", "highlights"]
    splits = {}
    for name in needed:
        if name not in sources:
            raise DataError(f"There is no {name} data. Pass --{name}_file, or a data set with a {name} split.")
        wanted = [Column("--text_column", texts), Column("--summary_column", summaries, required=name != "test")]
        splits[name] = data.rows_of(sources[name], name, wanted, keep_empty=name == "test")[: limits[name]]
    return splits


def load_model(options: ModelArguments, data_options: DataArguments) -> tuple[Any, Any]:
    name = options.model_name_or_path
    hub = {key: getattr(options, key) for key in ("cache_dir", "token", "trust_remote_code")}
    hub["revision"] = options.model_revision
    config = transformers.AutoConfig.from_pretrained(options.config_name or name, **hub)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        options.tokenizer_name or name, use_fast=options.use_fast_tokenizer, **hub
    )
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, config=config, **hub)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    if data_options.lang:
        tokenizer.src_lang = tokenizer.tgt_lang = data_options.lang
        if config.decoder_start_token_id is None:
            start = tokenizer.convert_tokens_to_ids(data_options.lang)
            model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = start
    if data_options.forced_bos_token:
        model.generation_config.forced_bos_token_id = tokenizer.convert_tokens_to_ids(data_options.forced_bos_token)
    positions = getattr(config, "max_position_embeddings", None)
    if positions and positions < data_options.max_source_length:
        try:
            if options.resize_position_embeddings is False:
                raise NotImplementedError
            model.resize_position_embeddings(data_options.max_source_length)
        except NotImplementedError:
            raise DataError(f"{name} takes {positions} tokens at most. Pass --max_source_length {positions}.") from None
    return model, tokenizer


def encode(rows: Rows, tokenizer: Any, options: DataArguments, prefix: str, target_length: int) -> Dataset:
    padding = "max_length" if options.pad_to_max_length else False
    has_summaries = any(summary for _, summary in rows)

    def tokenize(batch: dict[str, list[str]]) -> Any:
        texts = [prefix + text for text in batch["text"]]
        encoded = tokenizer(texts, max_length=options.max_source_length, padding=padding, truncation=True)
        if has_summaries:
            targets = tokenizer(
                text_target=batch["summary"], max_length=target_length, padding=padding, truncation=True
            )
            hidden = tokenizer.pad_token_id if options.ignore_pad_token_for_loss else None
            encoded["labels"] = [[-100 if token == hidden else token for token in row] for row in targets["input_ids"]]
        return encoded

    table = Dataset.from_dict({"text": [text for text, _ in rows], "summary": [summary for _, summary in rows]})
    return table.map(
        tokenize, batched=True, remove_columns=["text", "summary"], num_proc=options.preprocessing_num_workers
    )


def decode(tokenizer: Any, ids: Any) -> list[str]:
    ids = np.where(ids == -100, tokenizer.pad_token_id, ids)
    return [" ".join(text.split()) for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]


def rouge(tokenizer: Any, prediction: EvalPrediction) -> dict[str, float]:
    def by_sentence(text: str) -> str:  # rougeLsum wants one on each line
        return re.sub(r"(?<=[.!?]) ", "\n", text)

    scorer = RougeScorer(ROUGE_KINDS, use_stemmer=True)
    pairs = zip(decode(tokenizer, prediction.label_ids), decode(tokenizer, prediction.predictions), strict=True)
    scores = [scorer.score(by_sentence(wanted), by_sentence(made)) for wanted, made in pairs if wanted]
    metrics = {kind: round(100 * float(np.mean([score[kind].fmeasure for score in scores])), 4) for kind in ROUGE_KINDS}
    return metrics | {
        "gen_len": float(np.isin(prediction.predictions, [-100, tokenizer.pad_token_id], invert=True).sum(1).mean())
    }


def main(argv: list[str]) -> None:
    model_options, options, args, start_again = parse(argv)
    splits = data.together(lambda: read_splits(options, model_options, args))
    transformers.set_seed(args.seed)
    model, tokenizer = data.together(lambda: load_model(model_options, options))

    usual = (getattr(model.config, "task_specific_params", None) or {}).get("summarization", {}).get("prefix", "")
    prefix = usual if options.source_prefix is None else options.source_prefix
    longest = options.val_max_target_length or options.max_target_length
    lengths = {"train": options.max_target_length, "validation": longest, "test": longest}
    encoded = {name: encode(rows, tokenizer, options, prefix, lengths[name]) for name, rows in splits.items()}
    args.generation_max_length = args.generation_max_length or longest
    args.generation_num_beams = args.generation_num_beams or options.num_beams
    label_padding = -100 if options.ignore_pad_token_for_loss else tokenizer.pad_token_id
    trainer = Seq2SeqTrainer(
        model=model,
        args=args,
        train_dataset=encoded.get("train"),
        eval_dataset=encoded.get("validation"),
        processing_class=tokenizer,
        data_collator=Collator(
            tokenizer, model, label_pad_token_id=label_padding, pad_to_multiple_of=8 if args.fp16 else None
        ),
        compute_metrics=(lambda prediction: rouge(tokenizer, prediction)) if args.predict_with_generate else None,
        callbacks=[DDPCallback()],
    )

    def record(stage: str, split: str, metrics: dict[str, float]) -> None:
        metrics[f"{stage}_samples"] = len(splits[split])
        trainer.log_metrics(stage, metrics)
        trainer.save_metrics(stage, metrics)

    output = Path(args.output_dir)
    if args.do_train:
        has_checkpoint = not start_again and output.is_dir() and get_last_checkpoint(str(output)) is not None
        resume = bool(distributed_concat(has_checkpoint).any())  # hosts may have disks of their own
        if resume and not args.resume_from_checkpoint:
            data.say(f"Going on from the last checkpoint in {output}. Pass --overwrite_output_dir to start again.")
        record("train", "train", trainer.train(resume_from_checkpoint=args.resume_from_checkpoint or resume).metrics)
        trainer.save_model(os.environ.get("SM_MODEL_DIR"))
        trainer.save_state()
    if args.do_eval:
        record("eval", "validation", trainer.evaluate())
    if args.do_predict:
        args.predict_with_generate = True  # there is no text to write otherwise
        prediction = trainer.predict(encoded["test"], metric_key_prefix="predict")
        record("predict", "test", prediction.metrics)
        if trainer.is_world_process_zero():
            lines = "".join(f"{text}\n" for text in decode(tokenizer, prediction.predictions))
            (output / "generated_predictions.txt").write_text(lines, encoding="utf-8")
    if args.push_to_hub:
        trainer.push_to_hub(finetuned_from=model_options.model_name_or_path, tasks="summarization")


if __name__ == "__main__":
    main(sys.argv[1:])
