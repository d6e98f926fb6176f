"""The private parts of multiprocessing, atexit, torch and accelerate that starting and ending a child needs."""

import atexit
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import forkserver


def stop_fork_server() -> None:
    """Kill the fork server, which would not answer while it imports. The next child starts a new one."""
    server = vars(forkserver)["_forkserver"]
    if server._forkserver_pid is not None:
        os.kill(server._forkserver_pid, signal.SIGKILL)
        server._stop()


def cuda_is_lost() -> bool:
    """Tell whether this process was forked from one that had initialised CUDA."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.cuda._is_in_bad_fork())


def wait_for_threads() -> None:
    """Wait for the script's threads, as Python does at its end."""
    threading._shutdown()  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def flush_files() -> None:
    """Flush the files that the script has left open, since a child exits without closing them."""
    for each in [sys.stdout, sys.stderr, *gc.get_objects()]:
        if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with suppress(Exception):
                each.flush()


def accelerate_variables(config_file: str) -> tuple[dict[str, str], int, int]:
    """Return the environment that `accelerate launch` would give a script, and its numbers of ranks and of hosts."""
    from accelerate.commands import launch
    from accelerate.utils import launch as environments

    args = launch.launch_command_parser().parse_args(["--config_file", config_file, "script.py"])
    args, defaults, has_precision = launch._validate_launch_command(args)
    args.main_process_port = 0  # accelerate would refuse a port that is in use, although we use none of its own
    if args.use_deepspeed and not args.cpu:
        fields = [*defaults.deepspeed_config, *(["mixed_precision"] if has_precision else [])]
        args.deepspeed_fields_from_accelerate_config = ",".join(fields)
        variables = environments.prepare_deepspeed_cmd_env(args)[1]
    elif (args.use_fsdp or args.multi_gpu or args.use_megatron_lm) and not args.cpu:
        variables = environments.prepare_multi_gpu_env(args)
    else:
        variables = environments.prepare_simple_launcher_cmd_env(args)[1]
    return variables, int(args.num_processes), int(args.num_machines)


def never_compile(function: Callable[..., object]) -> None:
    """Keep Dynamo from tracing this function's own frame. Unlike `torch.compiler.disable`, it adds no wrapper."""
    sys.modules["torch._dynamo.eval_frame"].skip_code(function.__code__)
