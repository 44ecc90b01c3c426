"""Choosing the network interface for gloo.

gloo listens on the address that this machine's name resolves to. On many clusters that is none, or a loopback
address, and then the nodes cannot reach each other.
"""

import ipaddress
import os
import socket
import struct
import sys
from contextlib import suppress

import torch.distributed as dist

SIOCGIFADDR = 0x8915  # asks Linux for an interface's IPv4 address


def choose_gloo_interface(store: "dist.Store", rank: int, world_size: int, first_host: str) -> None:
    """If gloo would not be reachable, give it the interface that leads to the other nodes. Every rank must call it."""
    store.set(f"address/{rank}", _own_address_towards(first_host))
    if sys.platform != "linux" or "GLOO_SOCKET_IFNAME" in os.environ or _own_name_is_reachable():
        return
    addresses = [text.decode() for text in store.multi_get([f"address/{other}" for other in range(world_size)])]
    if remote := next((address for address in addresses if address and not _is_loopback(address)), None):
        own_address = addresses[rank] if addresses[rank] and not _is_loopback(addresses[rank]) else None
        if interface := _interface_with(own_address or _own_address_towards(remote)):
            os.environ["GLOO_SOCKET_IFNAME"] = interface


def _own_address_towards(host: str) -> str:
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # For UDP this only looks up the route; nothing is sent.
        return probe.getsockname()[0]
    return ""


def _own_name_is_reachable() -> bool:
    with suppress(OSError):
        family, _, _, _, address = socket.getaddrinfo(socket.gethostname(), None)[0]
        with socket.socket(family) as probe:
            probe.bind(address)  # This fails if the name leads to an address that no interface here has.
        return not _is_loopback(str(address[0]))
    return False


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interface_with(address: str) -> str | None:
    import fcntl

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no IPv4 address.
                answer = fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None
