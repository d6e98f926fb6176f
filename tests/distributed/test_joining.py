"""Start-up on one host. labs/test_hosts.py has the faults that need several."""

import socket
import time

import pytest
import torch

import toys
from hf_ddp_ext.distributed import compat
from hf_ddp_ext.distributed import rendezvous as join
from hf_ddp_ext.distributed.store import serve
from hf_ddp_ext.environments.network import free_port


def refused(ranks, count, changes, prepare=lambda rank: None, limit=30):
    def body(rank):
        prepare(rank)
        with pytest.raises((join.JoinError, ValueError)) as caught:
            toys.arguments(ddp_join_timeout=limit)
        return str(caught.value)

    return ranks.run(body, count, env=changes, deadline=25)


def test_a_missing_rank_is_named_while_waiting_and_at_the_limit(ranks):
    messages = refused(ranks, 2, {"WORLD_SIZE": "4"}, lambda rank: setattr(join, "_FIRST_NOTE_S", 1), limit=2)
    assert all("missing ranks 2-3 of 4" in message and "ddp_join_timeout" in message for message in messages)
    assert "has been waiting" in ranks.output


def test_a_rank_taken_twice(ranks):
    messages = refused(ranks, 3, lambda rank: {"RANK": str(min(rank, 1))})
    assert all("Rank 1 is taken twice" in message for message in messages)


def test_rank_0_taken_twice(ranks):
    assert all("Rank 0 is taken twice" in message for message in refused(ranks, 2, {"RANK": "0"}))


@pytest.mark.parametrize(("owner", "step"), [(join.stores, "serve"), (join.network, "network_stack")])
def test_rank_0_taken_twice_while_the_one_that_serves_is_slow(ranks, owner, step):
    def prepare(rank):
        original = getattr(owner, step)

        def slow(*args):
            result = original(*args)  # serve raises in the process that lost the port
            (ranks.folder / "delayed").touch()
            time.sleep(1)
            return result

        setattr(owner, step, slow)

    assert all("Rank 0 is taken twice" in message for message in refused(ranks, 2, {"RANK": "0"}, prepare))
    assert (ranks.folder / "delayed").exists()


def test_a_port_that_another_jobs_store_has(ranks):
    port = free_port()
    server = serve(port)
    changes = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    assert f"port {port} on 127.0.0.1 is taken" in refused(ranks, 1, changes)[0]
    del server


def test_different_world_sizes(ranks):
    messages = refused(ranks, 2, lambda rank: {"WORLD_SIZE": str(2 + rank)})
    assert all("different world sizes" in message and "has 3" in message for message in messages)


def test_different_torch_versions(ranks):
    messages = refused(ranks, 2, {}, lambda rank: setattr(torch, "__version__", f"2.{rank}.0"))
    assert all("different torch versions" in message and "has 2.1.0" in message for message in messages)


def test_a_master_that_never_comes(ranks):
    messages = refused(ranks, 2, lambda rank: {"RANK": str(rank + 1), "WORLD_SIZE": "3"}, limit=1)
    assert all("unreachable (the connection is refused)" in message for message in messages)


def test_a_port_that_another_program_has(ranks):
    with socket.create_server(("", 0)) as other:
        changes = {
            "RANK": "0",
            "WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(other.getsockname()[1]),
        }
        assert "is taken" in refused(ranks, 1, changes)[0]


def test_an_interface_that_does_not_exist(ranks):
    assert all("127.0.0.1" in message for message in refused(ranks, 2, {"GLOO_SOCKET_IFNAME": "nowhere0"}))


def test_a_store_that_outlives_its_ranks_can_be_joined_again_in_any_order(ranks):
    port = free_port()
    server = serve(port)
    for late in (0, 1):
        body = lambda rank, late=late: time.sleep(rank == late) or toys.trainer().train().global_step  # noqa: E731
        env = lambda rank: {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}  # noqa: E731
        assert ranks.agreed(body, env=env) == 6
    del server


def test_a_second_group_shares_the_server_of_the_first(ranks):
    def body(rank):
        toys.arguments()
        kept = compat.default_store()
        torch.distributed.destroy_process_group()
        return toys.trainer().train().global_step, kept is not compat.default_store()

    assert ranks.agreed(body) == (6, True)


def test_a_failed_start_reaches_the_launchers_error_file(ranks):
    refused(ranks, 2, {"WORLD_SIZE": "3", "TORCHELASTIC_ERROR_FILE": "error.json"}, limit=1)
    assert "missing rank 2" in (ranks.folder / "error.json").read_text()
