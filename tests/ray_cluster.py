"""A real Ray cluster of two nodes on loopback. Each has its own working directory and stand-in GPUs."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.s3 import free_port

RAY = str(Path(sys.executable).with_name("ray"))


class RayCluster:
    def __init__(self, home, private, resources):
        # Given 127.0.0.1, Ray looks for the machine's outside address.
        self.address, self.nodes = f"127.0.0.2:{free_port()}", []
        self._home, self._private, self._resources = home, private, resources
        # Ray would otherwise ask cloud metadata addresses, and report that its reports are off.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {
            "HOME": str(home),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{free_port()}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "only-for-tests",
        }

    def add_node(self):
        number = len(self.nodes) + 1
        if self.nodes:
            # The driver is on the first node, whose process ids it has to share.
            inside, role = ["--pid", "--mount-proc"], [f"--address={self.address}"]
        else:
            inside = []
            role = ["--head", f"--port={self.address.split(':')[1]}", "--include-dashboard=false"]
            role += [f"--temp-dir={self._home}"]
        setup = f'hostname n{number} && mount -t tmpfs private "$0" && exec "$@"'
        command = ["unshare", "--uts", "--mount", "--kill-child", *inside, "sh", "-c", setup, self._private]
        command += [
            RAY,
            "start",
            "--block",
            f"--node-ip-address=127.0.0.{1 + number}",
            *role,
            *self._resources,
        ]
        command += [
            f"--min-worker-port={20000 + 1000 * number}",
            f"--max-worker-port={20999 + 1000 * number}",
        ]
        log = self._home / f"n{number}.log"
        with log.open("w") as output:
            environment = os.environ | self.environment | {"PYTHONUNBUFFERED": "1"}
            environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = str(int(number > 1))  # Needed to join.
            self.nodes.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
        while "Ray runtime started" not in log.read_text():
            assert self.nodes[-1].poll() is None, log.read_text()
            time.sleep(0.1)

    def kill(self, node):
        """Outright, as a power cut would."""
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(node.pid)
            for process in [parent, *parent.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        node.wait()


@contextmanager
def two_nodes(private, cpus=1, gpus=0):
    """Each node sees an empty folder of its own at `private`."""
    assert not any(psutil.net_if_addrs().keys() - {"lo"}), "Run this under tests/loopback-only."
    resources = [f"--num-cpus={cpus}", f"--num-gpus={gpus}", f"--object-store-memory={1 << 30}"]
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        cluster = RayCluster(Path(home), private, resources)
        try:
            cluster.add_node()
            cluster.add_node()
            yield cluster
        finally:
            for node in cluster.nodes:
                if node.poll() is None:
                    cluster.kill(node)
