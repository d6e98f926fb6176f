# hf-ddp sweep --nproc-per-node 2 examples/run_summarization/sweep.yaml --output_dir out/sweep
#
# Flags after this file's name go to the script, as in: --train_file mine.jsonl --validation_file held_out.jsonl
program: run_summarization.py
command:
  - ${interpreter}
  - ${program}
  - --do_train
  - --do_eval
  - --predict_with_generate
  - --eval_strategy=epoch
  - --save_total_limit=1
  - ${args}
method: bayes
run_cap: 16
metric:
  name: eval/rougeL
  goal: maximize
early_terminate:
  type: hyperband
  min_iter: 1
parameters:
  learning_rate:
    distribution: log_uniform_values
    min: 3e-5
    max: 3e-3
  per_device_train_batch_size:
    values: [4, 8]
  label_smoothing_factor:
    values: [0, 0.1]
  num_beams:
    values: [1, 4]
