"""`hf-ddp launch`: torch's elastic launcher, after the checks that it would hang without."""

import functools
import logging
import os
import sys
import threading
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hf_ddp_ext import masking
from hf_ddp_ext.environments import network
from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import logger

_HELP = """\
usage: hf-ddp launch [--join-timeout SECONDS] [torchrun's flags] SCRIPT [ARGS ...]

Runs SCRIPT under torch's elastic launcher, on Windows too. With several nodes it first checks that all have come,
that they agree, and that they reach each other. It exits with the code of the first rank that failed.

  --join-timeout SECONDS  how long to wait for the other nodes and ranks (default: 900)
  --nproc-per-node N      processes on this host
  --nnodes N              hosts in the job
  --node-rank N           this host's number, from 0
  --master-addr HOST      the host whose node rank is 0
  --master-port PORT      a free port there (default: 29500; on one host, any free port)
  --max-restarts N        how often to start all ranks again after a failure

As under torchrun, each of several processes gets one thread unless OMP_NUM_THREADS is set.
All other flags of `torchrun --help` work too, spelt with - or with _.
"""
_DEFAULT_PORT = 29500


def main(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        print(_HELP, end="")
        return 0 if words else 2
    return start(make_parser("hf-ddp launch").parse_args(words))


def make_parser(command: str) -> ArgumentParser:
    from torch.distributed import run

    parser = run.get_args_parser()
    parser.prog = command
    parser.usage = f"see `{command} --help`"
    parser.add_argument("--join-timeout", "--join_timeout", type=float, metavar="SECONDS")
    return parser


def start(args: Namespace, command: str = "hf-ddp launch") -> int:
    """Start this host's ranks, wait for them, and return the exit code."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    from hf_ddp_ext.distributed.rendezvous import TIMEOUT_VARIABLE
    from hf_ddp_ext.distributed.start import join_timeout
    from hf_ddp_ext.errors import JoinError

    try:
        limit = join_timeout(args.join_timeout)
        os.environ[TIMEOUT_VARIABLE] = str(limit)
        _work_without_libuv()
        logging.getLogger(run.__name__).addFilter(lambda record: "OMP_NUM_THREADS" not in str(record.msg))
        logging.getLogger(SignalException.__module__).addFilter(lambda record: "exitcode" not in str(record.msg))
        with _gathered(args, limit, *run.parse_min_max_nnodes(args.nnodes)):
            run.run(args)
    except (SetupError, JoinError, RendezvousError) as error:
        logger.error(str(error) or f"The rendezvous at {args.rdzv_endpoint} failed: {type(error).__name__}.")
        return 2 if isinstance(error, SetupError) else 1
    except ChildFailedError as error:
        return _first_failure(error, command)
    except SignalException as error:
        return 128 + int(error.sigval)
    except KeyboardInterrupt:
        return 130
    return 0


@contextmanager
def _gathered(args: Namespace, limit: float, fewest: int, most: int) -> Iterator[None]:
    from hf_ddp_ext.distributed.rendezvous import Rendezvous

    if limit <= 0:
        raise SetupError(f"--join-timeout must be above 0, not {limit:g}.")
    if not (args.module or args.no_python or os.path.exists(args.training_script)):
        raise SetupError(f"There is no script at {args.training_script!r}.")
    on_one_host = args.standalone or most == 1
    if on_one_host:
        _meet_on_loopback(args)
    if args.rdzv_backend != "static":
        args.rdzv_conf = f"join_timeout={limit:.0f},read_timeout={limit:.0f},{args.rdzv_conf}".rstrip(",")
        with _saying_whom_we_wait_for(args.rdzv_endpoint, fewest):
            yield
        return
    if not 0 <= args.node_rank < most:
        raise SetupError(f"--node-rank {args.node_rank} contradicts --nnodes {args.nnodes}: use 0 to {most - 1}.")
    host = args.master_addr
    port = args.master_port or _DEFAULT_PORT
    if args.rdzv_endpoint:
        from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

        host, port = parse_rendezvous_endpoint(args.rdzv_endpoint, port)
    join = Rendezvous(
        *("node", args.node_rank, most, host, port),
        serves=args.node_rank == 0,
        timeout=limit,
        prefix="hf_ddp_ext/launch/",
        interface=os.environ.get("GLOO_SOCKET_IFNAME"),
        on_one_host=on_one_host,
    )
    joined = join.run()  # holds the server, which torch's launcher goes on to share
    joined.export_interface()  # for scripts that start their own group
    args.master_port = port
    yield


def _meet_on_loopback(args: Namespace) -> None:
    """Replace torchrun's own ways for one host, which listen on all interfaces and need the host's name to resolve."""
    from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

    port = args.master_port
    if args.rdzv_backend != "static":
        args.node_rank = 0  # other backends ignore it
    elif args.rdzv_endpoint:
        port = parse_rendezvous_endpoint(args.rdzv_endpoint, port or _DEFAULT_PORT)[1]
    may_move = args.standalone or port == _DEFAULT_PORT
    if not port or (may_move and network.why_unreachable(network.LOOPBACK, port, 1) is None):
        port = network.free_port()
    args.master_addr = network.LOOPBACK
    args.master_port = port
    args.standalone = False
    args.rdzv_backend = "static"
    args.rdzv_endpoint = ""


@contextmanager
def _saying_whom_we_wait_for(endpoint: str, nodes: int) -> Iterator[None]:
    """An elastic rendezvous has no fixed members to check, so all we can say is that it is not complete."""
    import psutil

    over = threading.Event()
    began = time.monotonic()

    def remind() -> None:
        while not over.wait(10 if time.monotonic() - began < 1 else 30) and not psutil.Process().children():
            logger.warning(
                f"Waiting {time.monotonic() - began:.0f} s for {nodes} nodes at {endpoint}. Check that all have "
                "started with the same --rdzv-id and --rdzv-endpoint, and that its port is open."
            )

    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _work_without_libuv() -> None:
    """Torch's rendezvous asks for the libuv store, which Windows builds lack, whatever USE_LIBUV says."""
    import torch.distributed as dist
    from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend, static_tcp_rendezvous

    from hf_ddp_ext.distributed.store import USE_LIBUV

    if USE_LIBUV:
        return
    os.environ["USE_LIBUV"] = "0"

    class Store(dist.TCPStore):
        __init__ = functools.partialmethod(dist.TCPStore.__init__, use_libuv=False)

    for module in (dist, static_tcp_rendezvous, c10d_rendezvous_backend):
        vars(module)["TCPStore"] = Store


def _first_failure(error: Any, command: str) -> int:
    """Say which rank failed first, and pass on its exit code."""
    rank, failure = error.get_first_failure()
    message = failure.message.get("message") if isinstance(failure.message, dict) else None
    codes = [failure.exitcode, *(other.exitcode for other in error.failures.values())]
    # A rank that was killed is the cause of the others' ends, even if one of those wrote the report.
    code = next((each for each in codes if each < 0 and each != -15), codes[0]) if message else codes[0]
    ended = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
    summary = message.partition("\n")[0] if message else f"rank {rank} {ended}."
    print(f"{command}: {masking.mask(summary)}", file=sys.stderr)
    return int(128 - code if code < 0 else code)
