"""The script's model and data options. Their names are those that users of transformers' example already type."""

from dataclasses import dataclass, field
from typing import Any


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class ModelArguments:
    model_name_or_path: str = _option("google-t5/t5-small", "An encoder-decoder model: a name on the Hub, or a folder.")
    config_name: str | None = _option(None, "Take the configuration from here instead.")
    tokenizer_name: str | None = _option(None, "Take the tokenizer from here instead.")
    cache_dir: str | None = _option(None, "Where downloads are kept.")
    use_fast_tokenizer: bool = True
    model_revision: str = _option("main", "A branch, tag or commit on the Hub.")
    token: str | None = _option(None, "For private models and data. Default: the one that you logged in with.")
    trust_remote_code: bool = _option(False, "Run the code that comes with the model.")
    resize_position_embeddings: bool | None = _option(None, "For inputs longer than the model's. Default: if needed.")


@dataclass
class DataArguments:
    dataset_name: str | None = _option(None, "A data set on the Hub, or a local folder.")
    dataset_config_name: str | None = None
    train_file: str | None = _option(None, "CSV, TSV, JSON, JSON Lines or Parquet.")
    validation_file: str | None = None
    test_file: str | None = _option(None, "It need not have summaries.")
    text_column: str | None = _option(None, "Default: dialogue, document, article or text.")
    summary_column: str | None = _option(None, "Default: summary or highlights.")
    source_prefix: str | None = _option(None, "Put before each text. Default: the model's own for summarization.")
    lang: str | None = _option(None, "The language code, for multilingual models such as mBART.")
    forced_bos_token: str | None = _option(None, "A token that every summary must begin with, such as that code.")
    max_source_length: int = _option(1024, "In tokens; longer texts are cut.")
    max_target_length: int = _option(128, "In tokens; longer summaries are cut.")
    val_max_target_length: int | None = _option(None, "The same when evaluating and generating. Default: as above.")
    num_beams: int | None = 1
    pad_to_max_length: bool = _option(False, "Pad to the lengths above, and not to each batch's longest.")
    ignore_pad_token_for_loss: bool = True
    max_train_samples: int | None = None
    max_eval_samples: int | None = None
    max_predict_samples: int | None = None
    preprocessing_num_workers: int | None = _option(None, "Processes for tokenizing.")
    overwrite_cache: bool = _option(False, "Accepted for old commands; tokenized data is never cached.")


@dataclass
class RestartArguments:
    """Part of the training arguments until transformers 5."""

    overwrite_output_dir: bool = _option(False, "Start again, although --output_dir has a checkpoint.")
