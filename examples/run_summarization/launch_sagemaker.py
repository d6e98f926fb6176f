"""Start run_summarization.py as a SageMaker training job. This creates paid AWS resources.

pip install "sagemaker<3"
python examples/run_summarization/launch_sagemaker.py --role ARN --image_uri IMAGE
"""

import argparse
import shutil
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
HYPERPARAMETERS = {
    "dataset_name": "samsum",
    "model_name_or_path": "facebook/bart-large-cnn",
    "do_train": True,
    "do_eval": True,
    "do_predict": True,
    "predict_with_generate": True,
    "fp16": True,
    "learning_rate": 5e-5,
    "num_train_epochs": 3,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "seed": 7,
    # Synced to S3 and restored after a spot interruption. The final model goes to SM_MODEL_DIR.
    "output_dir": "/opt/ml/checkpoints",
}
DISTRIBUTIONS = {
    "torchrun": {"torch_distributed": {"enabled": True}},
    "mpi": {"mpi": {"enabled": True}},
    "smddp": {"smdistributed": {"dataparallel": {"enabled": True}}},
}


def stage(folder: Path) -> Path:
    """The job's source: the example, the package, and what the image may lack."""
    skip = shutil.ignore_patterns("__pycache__")
    for part in ("examples/common", "examples/run_summarization", "src/hf_ddp_ext"):
        shutil.copytree(PROJECT / part, folder / Path(part).name, ignore=skip)
    needs = ["transformers>=4.57,<6", "accelerate>=1.10,<2", "optuna>=4.3,<6", "sqlalchemy>=2", "psutil>=5.9"]
    needs += ["chardet>=7.8", "datasets>=3", "rouge-score>=0.1.2"]
    (folder / "requirements.txt").write_text("\n".join(needs) + "\n")
    # The toolkit wants its entry point at the top of the folder.
    starter = "import sys\n\nfrom run_summarization.run_summarization import main\n\nmain(sys.argv[1:])\n"
    (folder / "train.py").write_text(starter)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--role", required=True, help="the job's IAM role")
    parser.add_argument("--image_uri", required=True, help="a PyTorch training image, with torch 2.6 or later")
    parser.add_argument("--instance_type", default="ml.p4d.24xlarge")
    parser.add_argument("--instance_count", type=int, default=2)
    parser.add_argument("--distribution", choices=DISTRIBUTIONS, default="torchrun")
    parser.add_argument("--checkpoint_s3_uri", help="where checkpoints are kept between interruptions")
    options = parser.parse_args()

    from sagemaker.pytorch import PyTorch

    with tempfile.TemporaryDirectory() as folder:
        PyTorch(
            entry_point="train.py",
            source_dir=str(stage(Path(folder))),
            role=options.role,
            image_uri=options.image_uri,
            instance_type=options.instance_type,
            instance_count=options.instance_count,
            distribution=DISTRIBUTIONS[options.distribution],
            checkpoint_s3_uri=options.checkpoint_s3_uri,
            hyperparameters=HYPERPARAMETERS,
        ).fit()


if __name__ == "__main__":
    main()
