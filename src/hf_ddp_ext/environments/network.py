"""Hosts, addresses and interfaces."""

import functools
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from hf_ddp_ext.errors import SetupError

LOOPBACK = "127.0.0.1"


@functools.cache
def machine() -> str:
    """Equal for two processes only if they mean the same by a process id."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text()[:8], os.readlink("/proc/self/ns/pid")]
    return " ".join(parts)


def network_stack() -> str:
    """Equal for two processes only if they reach each other over loopback."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8] + os.readlink("/proc/self/ns/net")
    return socket.gethostname()


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def route_to(host: str) -> str:
    """The local address that traffic to `host` leaves from. Sends nothing."""
    family, _, _, _, target = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM), key=lambda found: found[0])
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def interfaces() -> dict[str, list[str]]:
    """Addresses by interface, IPv4 first. On Windows the names are the adapters' own, which gloo wants too."""
    families = (socket.AF_INET, socket.AF_INET6)
    return {
        name: [entry.address.split("%")[0] for family in families for entry in entries if entry.family == family]
        for name, entries in psutil.net_if_addrs().items()
    }


def interface_with(address: str) -> str | None:
    known = interfaces()
    exact = [name for name, addresses in known.items() if address in addresses]
    alike = [name for name, addresses in known.items() if is_loopback(address) and any(map(is_loopback, addresses))]
    return next(iter(exact + alike), None)


def address_of(interface: str) -> str:
    known = {name: addresses for name, addresses in interfaces().items() if addresses}
    if interface not in known:
        listed = ", ".join(f"{name} ({addresses[0]})" for name, addresses in known.items())
        raise SetupError(
            f"GLOO_SOCKET_IFNAME={interface} is not an interface with an address on {socket.gethostname()}. "
            f"Unset it, or use one of: {listed}."
        )
    return known[interface][0]


def why_unreachable(host: str, port: int, timeout: float) -> str | None:
    """None if a TCP connection can be made."""
    try:
        socket.create_connection((host, port), timeout).close()
    except socket.gaierror:
        return "its name does not resolve"
    except ConnectionRefusedError:
        return "the connection is refused"
    except TimeoutError:
        return "nothing answers, as when a firewall drops the packets"
    except OSError as error:
        return (error.strerror or str(error)).lower()
    return None


@contextmanager
def listening(address: str) -> Iterator[int]:
    """A port for peers to test. The kernel completes their connections, so nothing has to accept them."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family, backlog=4096) as server:
        yield server.getsockname()[1]


def free_port() -> int:
    with listening(LOOPBACK) as port:
        return port


def is_own_port(port: int) -> bool:
    """Tell whether this process already listens on the port."""
    sockets = getattr(psutil.Process(), "net_connections" if psutil.version_info[0] >= 6 else "connections")
    with suppress(psutil.Error, OSError):
        return any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in sockets("tcp"))
    return False


def firewall_rule(source: str | None, port: int | None = None, platform: str = sys.platform) -> str:
    """The command that lets `source` in. Gloo and NCCL listen on arbitrary ports, so by default it opens all."""
    if platform == "win32":
        scope = (f" remoteip={source}" if source else "") + (f" localport={port}" if port else "")
        return f"netsh advfirewall firewall add rule name=hf-ddp dir=in action=allow protocol=TCP{scope}"
    if platform == "darwin":
        return "/usr/libexec/ApplicationFirewall/socketfilterfw --unblockapp PATH_TO_PYTHON"
    scope = (f" -s {source}" if source else "") + (f" --dport {port}" if port else "")
    return f"iptables -I INPUT -p tcp{scope} -j ACCEPT"


def own_address(master: str | None) -> str | None:
    """Return the address by which this host reaches the master, unless gloo has been told which interface to use."""
    return None if master is None or os.environ.get("GLOO_SOCKET_IFNAME") else route_to(master)


def nccl_has_an_interface() -> bool:
    """Tell whether the user or the image has chosen NCCL's interface, in the environment or in NCCL's own files."""
    files = [Path(os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")), Path("/etc/nccl.conf")]
    lines = [line for path in files if os.access(path, os.R_OK) for line in path.read_bytes().splitlines()]
    return "NCCL_SOCKET_IFNAME" in os.environ or any(line.startswith(b"NCCL_SOCKET_IFNAME") for line in lines)
