"""`hf-ddp doctor`: what this host has, what would be chosen on it, and whether several hosts can train together."""

import argparse
import json
import os
import platform
import socket
import sys
import time
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from hf_ddp_ext.cli import self_test
from hf_ddp_ext.environments import backend, detect, network
from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import table

FORMAT_VERSION = 1
HEALTHY = 0
BAD_SETUP = 1
BAD_NETWORK = 3
SELF_TEST_FAILED = 4
_PACKAGES = ("hf_ddp_ext", "torch", "transformers", "accelerate", "optuna", "ray", "deepspeed")
_TEST_BYTES = 8 << 20
_TEST_LIMIT_S = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Report on this host. Given the same node flags on each host, also test the network."
    parser.epilog = "Exit codes: 0 all is well, 1 a problem on this host, 2 wrong usage, 3 the network test failed, "
    parser.epilog += "4 the self-test failed."
    for flag, kind, default, text in (
        ("nnodes", int, 1, "hosts in the job"),
        ("node-rank", int, 0, "this host's number, from 0"),
        ("nproc-per-node", int, None, "processes that this host would run (the self-test: one for each GPU, or 2)"),
        ("master-addr", str, None, "the host whose node rank is 0"),
        ("master-port", int, 29500, "a free port there (default: 29500)"),
        ("join-timeout", float, 120.0, "seconds to wait for the other hosts (default: 120)"),
    ):
        spellings = dict.fromkeys([f"--{flag}", f"--{flag.replace('-', '_')}"])
        parser.add_argument(*spellings, type=kind, default=default, help=text)
    parser.add_argument(
        "--self-test", "--self_test", action="store_true", help="run a tiny real job with faults, in about two minutes"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    if not 0 <= args.node_rank < args.nnodes:
        parser.error(f"--node-rank {args.node_rank} contradicts --nnodes {args.nnodes}")
    if args.nnodes > 1 and not args.master_addr:
        parser.error("--nnodes above 1 needs --master-addr")
    if args.nproc_per_node is not None and args.nproc_per_node * args.nnodes < 1 + args.self_test:
        parser.error(f"--nproc-per-node {args.nproc_per_node} is too few: the self-test needs two ranks, and a job one")
    found = _examine_host(args)
    code = BAD_SETUP if found["problems"] else HEALTHY
    if args.self_test:
        import torch

        results = self_test.run(args, torch.cuda.device_count())
        found["self_test"] = [vars(result) for result in results]
        code = code if all(result.outcome == "ok" for result in results) else SELF_TEST_FAILED
    elif args.master_addr:
        found["network"] = _test_network(args, found["backend"])
        found["interface"] = found["network"].get("interface") or found["interface"]
        code = code if found["network"]["ok"] else BAD_NETWORK
    print(json.dumps(found | {"exit_code": code}, indent=2) if args.json else _as_text(found))
    return code


def _examine_host(args: argparse.Namespace) -> dict[str, Any]:
    import torch

    from hf_ddp_ext.distributed import start

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    hardware = start.hardware(use_cpu=False, shared_gpu=0 < len(gpus) < (args.nproc_per_node or 1))
    chosen, reason = backend.choose(hardware, None)
    problems = list(_problems(hardware))
    launcher = None
    try:
        place = detect.detect(os.environ)
        launcher = place and f"{place.launcher}, rank {place.rank} of {place.size}"
    except SetupError as error:
        problems.append(str(error))
    return {
        "version": FORMAT_VERSION,
        "host": socket.gethostname(),
        "platform": platform.platform(),
        "versions": {"python": platform.python_version()}
        | {name: _version(name) for name in _PACKAGES}
        | _gpu_versions(),
        "devices": gpus or [hardware.accelerator or f"cpu ({os.cpu_count()} cores)"],
        "launcher": launcher,
        "backend": chosen,
        "backend_reason": reason,
        "interface": os.environ.get("GLOO_SOCKET_IFNAME") or network.interface_with(detect.LOOPBACK),
        "interfaces": network.interfaces(),
        "problems": problems,
        "notes": list(_notes(hardware)),
    }


def _problems(hardware: backend.Hardware) -> Iterator[str]:
    import torch

    try:
        from hf_ddp_ext.trainer.compat import contract

        contract.check()
    except (ImportError, RuntimeError) as error:
        yield str(error)
    if "gloo" not in hardware.backends:
        yield "This build of torch has no gloo. Install one from PyPI."
    if sys.platform == "win32" and torch.__version__.startswith("2.8."):
        yield 'Windows builds of torch 2.8 fail with "unsupported gloo device". Install another version.'
    transport = os.environ.get("GLOO_DEVICE_TRANSPORT")
    if transport and (transport.upper() == "UV") == (sys.platform == "linux"):
        yield f"GLOO_DEVICE_TRANSPORT={transport} is not built for this platform. Unset it."
    if sys.platform == "win32" and os.environ.get("USE_LIBUV") == "1":
        yield "USE_LIBUV=1, but Windows builds of torch have no libuv store. Unset it."
    if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
        try:
            network.address_of(interface.split(",")[0])
        except SetupError as error:
            yield str(error)


def _notes(hardware: backend.Hardware) -> Iterator[str]:
    if sys.platform == "win32":
        yield "torchrun and multi-GPU `accelerate launch` do not start on Windows. Use `hf-ddp launch`."
        if hardware.accelerator == "cuda":
            yield "gloo crashes when it reduces CUDA tensors here, so DDPCallback sends gradients through the CPU."
    elif hardware.accelerator is None:
        yield "With no GPU, `accelerate launch --num_processes N` starts one process unless --multi_gpu is given."


def _test_network(args: argparse.Namespace, chosen: str | None) -> dict[str, Any]:
    import torch
    import torch.distributed as dist

    from hf_ddp_ext.distributed import compat
    from hf_ddp_ext.distributed.rendezvous import Rendezvous
    from hf_ddp_ext.distributed.store import within
    from hf_ddp_ext.errors import JoinError

    host = network.LOOPBACK if args.nnodes == 1 else args.master_addr
    join = Rendezvous(
        *("node", args.node_rank, args.nnodes, host, args.master_port),
        serves=args.node_rank == 0,
        timeout=args.join_timeout,
        prefix="hf_ddp_ext/doctor/",
        interface=os.environ.get("GLOO_SOCKET_IFNAME"),
        facts={"backend": chosen},
        on_one_host=args.nnodes == 1,
    )
    try:
        joined = join.run()
    except (JoinError, SetupError) as error:
        return {"ok": False, "error": str(error)}
    joined.export_interface()
    name = "nccl" if all(member["backend"] == "nccl" for member in joined.members) else "gloo"

    def all_reduce() -> float:
        compat.init_process_group(
            name, joined.store.under("torch").for_torch(), args.node_rank, args.nnodes, _TEST_LIMIT_S
        )
        values = torch.full([_TEST_BYTES // 4], args.node_rank + 1.0, device="cuda" if name == "nccl" else "cpu")
        began = time.perf_counter()
        dist.all_reduce(values)
        if not values.eq(args.nnodes * (args.nnodes + 1) / 2).all():
            raise RuntimeError("the sum is wrong")
        seconds = time.perf_counter() - began
        dist.barrier()
        dist.destroy_process_group()
        return seconds

    result = {"interface": joined.interface, "backend": name, "hosts": [member["host"] for member in joined.members]}
    try:
        return result | {"ok": True, "all_reduce_seconds": round(within(_TEST_LIMIT_S, all_reduce), 4)}
    except (RuntimeError, TimeoutError) as error:
        advice = "Check the interface, and that both ends have the same MTU."
        return result | {
            "ok": False,
            "error": f"All hosts reach each other, but the all-reduce failed: {error}. {advice}",
        }


def _gpu_versions() -> dict[str, str | None]:
    import torch

    if not torch.cuda.is_available():
        return {}
    has_nccl = torch.distributed.is_nccl_available()
    return {"cuda": torch.version.cuda, "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _as_text(found: dict[str, Any]) -> str:
    rows: list[tuple[object, ...]] = [
        ("host", f"{found['host']} ({found['platform']})"),
        *((name, version or "not installed") for name, version in found["versions"].items()),
        ("devices", ", ".join(found["devices"])),
        ("launcher", found["launcher"] or "none"),
        ("backend", f"{found['backend'] or 'default'}: {found['backend_reason']}"),
        ("interface", found["interface"] or "unknown"),
    ]
    lines = [
        table(rows),
        *(f"Note: {note}" for note in found["notes"]),
        *(f"Problem: {each}" for each in found["problems"]),
    ]
    if (tested := found.get("network")) and tested["ok"]:
        lines.append(
            f"Network: the master port and every pair of {len(tested['hosts'])} nodes work; an all-reduce of "
            f"{_TEST_BYTES >> 20} MiB over {tested['backend']} took {tested['all_reduce_seconds']} s."
        )
    elif tested:
        lines.append(f"Network problem: {tested['error']}")
    if steps := found.get("self_test"):
        rows = [(each["step"], each["outcome"], f"{each['seconds']:.1f} s", each["detail"]) for each in steps]
        lines += ["Self-test:", table(rows)]
    is_well = not found["problems"] and not tested and all(each["outcome"] == "ok" for each in steps or ())
    return "\n".join([*lines, "No problems found."] if is_well else lines)
