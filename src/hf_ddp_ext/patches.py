"""The table of every function of another library that this package replaces, in the order in which a run meets them.

A row names our function as `module.function`, what it replaces, for how long, and why. `Patcher.apply` refuses a
function that has no row. Our function gets the original one first, and then the call's arguments. A row whose reason
begins with "Set:" names instead the function that puts a replacement there by itself.
"""

from enum import Enum
from typing import NamedTuple


class Lifetime(Enum):
    """How long a patch stays."""

    PROCESS = "from when the package is first used until the process ends"
    TRAINER = "on one trainer, from one of its calls to the next"
    TRIAL = "one trial, or a whole search"
    CALL = "one call of a trainer, or a part of it"


class Patch(NamedTuple):
    """One replaced function."""

    function: str
    target: str
    """The kind of object that is given to `Patcher.apply`, and then the path from there."""
    reason: str


# fmt: off
HUB_WRITES = (
    "create_commit", "upload_file", "upload_folder", "upload_large_folder", "preupload_lfs_files", "create_branch",
    "create_tag", "delete_file", "delete_files", "delete_folder", "delete_branch", "delete_tag", "delete_repo",
    "move_repo", "update_repo_settings", "super_squash_history", "batch_bucket_files", "sync_bucket",
)
PATCHES: dict[Lifetime, list[Patch]] = {
    Lifetime.PROCESS: [
        # These seven call straight through for a trainer that has no callback of ours and is in no trial.
        Patch("callback._search", "Trainer.hyperparameter_search", "Stock's search hangs when a trial is pruned."),
        Patch("callback._train", "Trainer.train", "A callback can neither see its trainer nor catch an exception."),
        Patch("calls.training_step", "Trainer.training_step", "Tells Trainer's backward pass from a subclass's."),
        Patch("calls.evaluate", "Trainer.evaluate", "A call on some ranks only must be named."),
        Patch("calls.predict", "Trainer.predict", "A call on some ranks only must be named."),
        Patch("calls.evaluation_loop", "Trainer.evaluation_loop", "Stock repeats rows, and averages them in."),
        Patch("calls.save_model", "Trainer.save_model", "A sharded model saved on some ranks only must be named."),
        # These act for every trainer.
        Patch("hub_push.push", "Trainer.push_to_hub", "Stock would upload reports, studies and paused states."),
        Patch("hub_push.push", "Trainer._push_from_checkpoint", "The same, during training."),
        Patch("hub_push.save_without_token", "torch.save", "A push would publish the token in training_args.bin."),
        Patch("optimization._install_first", "Trainer.__init__", "Any trainer in an objective is part of its trial."),
        Patch("state.wait_on_own_device", "PartialState.wait_for_everyone", "It takes the local rank for the device."),
        # Parts of Python itself, and of torch's launcher.
        Patch("signals.hide_traceback", "sys.excepthook", "Set: after Ctrl-C, one report stands for all tracebacks."),
        Patch("patching._AfterImport.find_spec", "loader.exec_module", "Set: patches a module once it is imported."),
        Patch("launch._work_without_libuv", "module.TCPStore", "Set: Windows builds lack the store that it asks for."),
        # These call straight through outside a search.
        Patch("optimization._keep_batch", "TrainingArguments.__post_init__", "A group keeps the job's global batch."),
        Patch("logger_runs._start_wandb", "wandb.init", "A trial has one run, however often it pauses."),
        Patch("logger_runs._start_mlflow", "mlflow.start_run", "The same."),
        Patch("logger_runs._start_mlflow", "mlflow.tracking.fluent.start_run", "MLflow calls it by itself."),
        Patch("logger_runs._log_mlflow_params", "mlflow.log_params", "A run that goes on has its parameters."),
        Patch("hub_lookups._same_commit", "HfApi.resolve_revision", "A model must not change during a search."),
        Patch("hub_lookups._same_files", "hub.cached_files", "The same, for each file, also a missing one."),
        # `hf-ddp run` and `hf-ddp sweep`.
        Patch("hooks._take_our_fields", "TrainingArguments.__init__", "The script's arguments gain the mixin's."),
        Patch("hooks._post_init", "TrainingArguments.__post_init__", "They must join the other ranks first."),
        Patch("hooks._patch_arguments", "TrainingArguments.__init_subclass__", "Set: and so must a later subclass."),
        Patch("hooks._add_our_callback", "Trainer.__init__", "Every trainer of the script gets DDPCallback."),
        Patch("hooks._add_callback", "Trainer.add_callback", "The script's own DDPCallback replaces ours."),
        # `hf-ddp run --set`, and each run of a sweep's script.
        Patch("hooks._train", "Trainer.train", "Values must have found their routes by now, and scoring begins."),
        Patch("routes.Routes.parse", "ArgumentParser.parse_known_args", "Gives values to the parser that has them."),
        Patch("routes.Routes.build_config", "Config.__init__", "Gives a value to `Class.field`."),
        Patch("config_files.ConfigFiles.open", "io.open", "The script gets an edited copy of its config file."),
        Patch("config_files.ConfigFiles.watch", "builtins.open", "Set: it is the same function as io.open."),
        Patch("config_files._open_path", "Path.open", "On Python 3.10 it has kept the original of io.open."),
        Patch("hydra_config._compose", "Hydra.compose_config", "Gives values as overrides."),
        Patch("wandb_config.WandbConfig.init", "wandb.init", "Puts the values into wandb.config."),
        Patch("wandb_config.WandbConfig.sweep", "wandb.sweep", "It would contact a server."),
        Patch("wandb_config.WandbConfig.agent", "wandb.agent", "The script's function must run once."),
        Patch("wandb_config.WandbConfig.read_one", "Config.__getitem__", "A key that is read has found its route."),
        Patch("wandb_config.WandbConfig.read_one", "Config.get", "The same."),
        Patch("wandb_config.WandbConfig.read_all", "Config.as_dict", "The same, for all keys."),
        Patch("wandb_config.WandbConfig.read_all", "Config.items", "The same, for all keys."),
        Patch("wandb_config.WandbConfig.log", "run.log", "The score may be logged there."),
        Patch("wandb_config.WandbConfig.init", "wandb.log", "Set: it is the run's own method."),
        Patch("wandb_config.WandbConfig.set_summary", "Summary.__setitem__", "Or be put in the summary."),
        Patch("wandb_config.WandbConfig.update_summary", "Summary.update", "The same."),
        # Each run of a sweep's script.
        Patch("script_run._refuse_flags", "ArgumentParser.error", "The message must reach the sweep's console."),
        Patch("files.RunFiles.write_natively", "serialization._open_zipfile_writer", "torch.save has no audit event."),
        Patch("files.RunFiles.write_natively", "safetensors.serialize_file", "The same."),
        Patch("files.RunFiles.write_natively", "owner.save", "The same, for a tokenizer or a scripted module."),
        Patch("files.RunFiles.write_vocabulary", "Model.save", "The same, for a tokenizer's vocabulary."),
        Patch("files.RunFiles.write_shards", "arrow_dataset.iflatmap_unordered", "A spawned worker is not heard."),
        Patch("files.RunFiles.read_natively", "safetensors.safe_open", "It reads without one."),
        # The probe and the trials.
        Patch("refusals._search", "Study.ask", "A script with a search of its own has no one score."),
        Patch("refusals._search", "Tuner.fit", "The same, with Ray Tune."),
        Patch("refusals._search", "Trainer.hyperparameter_search", "The same, with any backend."),
        Patch("refusals._launch", "launcher.launch_agent", "The training would run where we cannot see it."),
        Patch("refusals._launch", "multiprocessing.spawn", "The same."),
        Patch("hub._create_no_repo", "api.create_repo", "Only the final run pushes."),
        *(Patch("hub._commit_nothing", f"owner.{name}", "The same.") for name in ("push_to_hub", *HUB_WRITES)),
    ],
    Lifetime.TRAINER: [
        Patch("winner.HeldWinner.use", f"trainer.{name}", "The winner is used with its own values, or is missing.")
        for name in ("evaluate", "predict", "save_model", "push_to_hub", "create_model_card")
    ],
    Lifetime.TRIAL: [
        Patch("compat._init_unless_started", "dist.init_process_group", "An objective may begin as a script does."),
        Patch("compat._destroy_unless_default", "dist.destroy_process_group", "The next trial needs the group."),
        Patch("compat._stop_search", "study.stop", "Optuna's works only inside study.optimize."),
        Patch("compat._stop_if_searching", "optuna.Study.stop", "The code of a finished trial is run again."),
        Patch("compat._state_without_patches", "study.__getstate__", "Optuna's callbacks often pickle the study."),
        Patch("screens.Terminal.write_above", "warnings.showwarning", "A warning must not garble the bar."),
        Patch("screens.Terminal.write_above", "handler.emit", "Nor must a log line."),
        Patch("trial_arguments.TrialValues.build_model", "trainer.call_model_init", "It must get the trial's values."),
        Patch("compat.replace_backend", "storage._backend", "Set: a journal must outlive a torn line."),
        Patch("objective.Objective._apply", "trainer.hp_space", "Set: the values are in the arguments already."),
        Patch("objective.Objective._apply", "trainer.hp_name", "Set: a trial's folder must be its own."),
        Patch("objective.Objective.set_up", "trainer._hp_search_setup", "Stock would truncate the values."),
        Patch("objective.Objective.report", "trainer._report_to_hp_search", "All ranks must prune together."),
        Patch("objective.Objective.keep_best", "trainer._determine_best_metric", "The best evaluation may count."),
        Patch("objective.Objective.on_event", "trainer.callback_handler.call_event", "Names the run, and scores it."),
        Patch("state._write_into", "callback._SummaryWriter", "A trial has one folder in TensorBoard."),
        Patch("probe.Probe._import", "builtins.__import__", "A script may set HF_HOME before its imports."),
        Patch("scorer.Scorer.evaluate", "Trainer.evaluate", "Only the validation data may choose the winner."),
        Patch("scorer.Scorer.evaluate", "Trainer.predict", "The same."),
        Patch("seeds._new_generator", "numpy.random.default_rng", "Without a seed it would differ in each trial."),
        Patch("seeds._seed_shifted", "torch.manual_seed", "A fresh seed must draw a new head or adapter."),
        Patch("seeds._seed_shifted", "torch.cuda.manual_seed", "The same, on a GPU."),
        Patch("seeds._seed_shifted", "torch.cuda.manual_seed_all", "The same."),
        Patch("base._skip_freeing", "accelerator.free_memory", "Its garbage collection can outlast a trial."),
        Patch("field_reads.FieldReads._get", "TrainingArguments.__getattribute__", "Shows a value that nobody reads."),
    ],
    Lifetime.CALL: [
        # train()
        Patch("worker._report_after_save", "trainer.callback_handler.call_event", "Ray must hear of checkpoints."),
        Patch("trial_arguments.build_for_generation", "trainer.call_model_init", "Stock loses generation_config."),
        Patch("call.TrainCall.load_weights", "trainer._load_from_checkpoint", "Stock loses some trained weights."),
        Patch("weights._RenamingLoader.load", "model.load_state_dict", "Weights may be saved under other names."),
        Patch("call.TrainCall.loop", "trainer._inner_training_loop", "All ranks must restart together."),
        Patch("state._save_nothing", "jit_manager._enable_checkpoint", "Its timer would save on one rank alone."),
        Patch("loop.TrainingLoop.on_event", "trainer.callback_handler.call_event", "Follows epochs and stops."),
        Patch("loop.TrainingLoop.build_loader", "trainer.get_train_dataloader", "Ranks may have uneven data."),
        Patch("loop._prepare_without_ddp", "trainer.accelerator.prepare_model", "One rank needs no DDP wrapper."),
        Patch("loaders.prepare", "trainer.accelerator.prepare_data_loader", "accelerate hides the whole stream."),
        Patch("merging.Merging.sampler", "trainer._get_train_sampler", "Length groups must not follow the ranks."),
        Patch("loop.TrainingLoop.plan", "trainer.set_initial_training_values", "Epochs end when no rank has data."),
        Patch("resuming.Resumption.load_rng_state", "trainer._load_rng_state", "The loader must be in place first."),
        Patch("reducer.Reducer._register_hook", "wrapper.register_comm_hook", "A reducer accepts only one hook."),
        Patch("reducer.Reducer._register_builtin", "wrapper._register_builtin_comm_hook", "The same, for torch's own."),
        Patch("sharding.renew_deepspeed", "trainer.hp_space", "Set: stock's set-up of a trial must draw nothing."),
        # A step.
        Patch("reducer.Reducer.silence_forward", "wrapper.reducer", "Set: it is prepared at backward instead."),
        Patch("reducer.Reducer.silence_forward", "wrapper.will_sync_module_buffers", "Set: forward must send nothing."),
        Patch("loop.TrainingLoop.next_batches", "trainer.get_batch_samples", "Ranks must know each other's counts."),
        Patch("loop.TrainingLoop.training_step", "trainer.training_step", "Weights each batch by its share."),
        Patch("step._MicroStep.compute_loss", "trainer.compute_loss", "It may divide by the accumulation itself."),
        Patch("step._MicroStep.backward", "autograd.backward", "Every backward pass goes through it, a user's too."),
        Patch("loop.TrainingLoop.count_flops", "trainer.floating_point_ops", "A subclass must see no empty slot."),
        Patch("decisions.Decisions.after_step", "trainer._maybe_log_save_evaluate", "Ranks must decide alike."),
        Patch("decisions.Decisions.log", "trainer.log", "A callback may ask for more in on_log."),
        Patch("decisions.Decisions.evaluate", "trainer._evaluate", "SIGTERM may cut it short."),
        Patch("decisions.Decisions.share_metrics", "trainer.evaluate", "A subclass's metrics may differ by rank."),
        # An evaluation.
        Patch("metrics.SharedMetrics.evaluation_loop", "trainer.evaluation_loop", "Finds a subclass's metrics too."),
        Patch("metrics.SharedMetrics.publish", "trainer.log", "Callbacks must see rank 0's metrics and timings."),
        Patch("metrics.SharedMetrics.publish", "trainer.callback_handler.on_predict", "The same, for predict()."),
        Patch("metrics.SharedMetrics.on_log", "trainer.callback_handler.on_log", "Corrects a subclass's own means."),
        Patch("eval_loop.Evaluation.predict", "trainer.prediction_step", "Keeps the outputs, and counts a row once."),
        Patch("eval_loop.Evaluation.count", "trainer._get_num_items_in_batch", "The loss is the batch's own mean."),
        Patch("eval_probes.GatherProbe.gather", "accelerator.gather_for_metrics", "Shows whether code keeps rows."),
        Patch("metrics._note_loss", "trainer.prediction_step", "A verdict needs each batch's loss."),
        Patch("evaluating.Evaluated.note_call", "trainer.compute_metrics", "It also needs a metric's inputs."),
        Patch("scores._tell_no_callback", "trainer.callback_handler.call_event", "Our own evaluations are silent."),
        # A checkpoint, and the end.
        Patch("loop._save_each_best", "trainer._determine_best_metric", "Stock may load other weights than the best."),
        Patch("resuming.Resumption.save_checkpoint", "trainer._save_checkpoint", "It must be whole or absent."),
        Patch("state._use_folder", "trainer._get_output_dir", "A paused trial saves in a hidden folder."),
        Patch("writer.CheckpointWriter.write_and_wait", "trainer.save_model", "Writes into the hidden folder."),
        Patch("writer.CheckpointWriter.write_weights", "trainer._save", "Stock cannot save a module's tied weights."),
        Patch("writer.CheckpointWriter.write", "trainer._save_optimizer_and_scheduler", "Into the hidden folder."),
        Patch("writer.CheckpointWriter.write", "trainer._save_scaler", "Into the hidden folder."),
        Patch("writer.CheckpointWriter.write_and_wait", "trainer._save_rng_state", "Into the hidden folder."),
        Patch("writer.CheckpointWriter.commit", "trainer.state.save_to_json", "Gives the folder its real name."),
        Patch("loop.TrainingLoop.load_best_model", "trainer._load_best_model", "Ranks may not share a disk."),
        Patch("hub_push._upload_folder", "hub.upload_folder", "Adds our files to those that are ignored."),
        Patch("loaders._join_by", "worker.join", "Stuck loader workers share one time limit."),
        Patch("loaders._kill", "worker.terminate", "They outlive SIGTERM."),
    ],
}
# fmt: on
