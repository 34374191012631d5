"""A real S3 server for the tests: MinIO, on loopback, with keys of its own."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import psutil

from jobs import ROOT

BUCKET = "runs"
KEYS = {"AWS_ACCESS_KEY_ID": "genbatch", "AWS_SECRET_ACCESS_KEY": "only-for-tests", "AWS_REGION": "us-east-1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def minio(folder):
    """Yields the environment in which `s3://runs` is this server's bucket."""
    assert not any(psutil.net_if_addrs().keys() - {"lo"}), "Run this under tests/loopback-only."
    program = shutil.which("minio", path=f"{ROOT}/.venv-minio/bin:{os.environ['PATH']}")
    assert program, "Install MinIO with `.ci/env minio`."
    (folder / "data" / BUCKET).mkdir(parents=True)
    address = f"127.0.0.1:{free_port()}"
    settings = {
        "MINIO_ROOT_USER": KEYS["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": KEYS["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "HOME": str(folder),
    }
    with (folder / "minio.log").open("w") as log:
        command = [program, "server", "--quiet", "--address", address, folder / "data"]
        server = subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)
    try:
        while not _is_ready(address):
            assert server.poll() is None, (folder / "minio.log").read_text()
            time.sleep(0.1)
        yield KEYS | {"AWS_ENDPOINT_URL": f"http://{address}"}
    finally:
        server.kill()
        server.wait()


def _is_ready(address):
    with suppress(OSError), urlopen(f"http://{address}/minio/health/cluster", timeout=5):
        return True
    return False
