"""TensorFlow's server listens on every interface, whatever its address. This keeps a loopback address from doing so."""

from __future__ import annotations

import ipaddress
import socket

from ipu_optim import schema
from ipu_optim.replicas import environment

_CONSENT = "IPU_OPTIM_LISTEN_ON_ALL_INTERFACES"
_LOOPBACK_NAMES = {"localhost", "localhost4", "localhost6", "ip6-localhost", "ip6-loopback"}


def check(address: str) -> None:
    """Refuse to serve on a loopback `host:port` if other machines could reach it, unless the user has agreed."""
    host, _, port = address.rpartition(":")
    if not environment.is_set(_CONSENT) and _is_loopback(host) and len(socket.if_nameindex()) > 1:
        problem = (
            f"TensorFlow cannot listen on loopback alone, and would open port {port} on every interface, with no "
            "authentication. On one machine, use ipu-optim train --workers, which opens no port, or a network "
            f"namespace that has only loopback. On a trusted network, set {_CONSENT}=1."
        )
        schema.refuse("TF_CONFIG's address", address, problem)


def _is_loopback(host: str) -> bool:
    """Goes by what is written. A machine's own name often resolves to loopback there, and to its address elsewhere."""
    labels = host.lower().rstrip(".").split(".")
    if labels[0] in _LOOPBACK_NAMES or labels[-1] == "localhost":
        return True
    try:  # This reads short forms such as 127.1 too, and looks nothing up.
        numeric = socket.getaddrinfo(host.strip("[]"), None, flags=socket.AI_NUMERICHOST)[0][4][0]
    except (OSError, UnicodeError):
        return False
    address = ipaddress.ip_address(numeric)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
