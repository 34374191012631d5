"""Keep a deployment on one node off the network. None of its listeners asks who is calling."""

import errno
import os
import socket
from importlib import import_module
from typing import Any

from torch.distributed import TCPStore

_ADDRESS = "127.0.0.1"
# Clusters often export these for jobs on several nodes, so they are replaced and not only filled in.
ENVIRONMENT = {"VLLM_HOST_IP": _ADDRESS} | {
    f"{name}_SOCKET_IFNAME": "lo" for name in ("GLOO", "NCCL", "HCCL")
}


def confine_rendezvous() -> None:
    """For a stage's worker. Whatever host torch's store is given, it listens on every interface."""
    if os.environ.get("VLLM_HOST_IP") == _ADDRESS:
        # By name, since torch.distributed hides this module behind a function.
        vars(import_module("torch.distributed.rendezvous"))["TCPStore"] = _loopback_store


def _loopback_store(host_name: str, port: int, is_master: bool, **options: Any) -> TCPStore:
    if is_master:
        try:
            options["master_listen_fd"] = socket.create_server((_ADDRESS, port)).detach()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:  # Then torch shares this process's own store, or raises.
                raise
    return TCPStore(_ADDRESS, port, is_master=is_master, **options)
