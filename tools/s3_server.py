"""A SeaweedFS S3 server on loopback, for tests and for trying `s3://` stores.

    python -m tools.s3_server [--port 8333]

It prints the variables to export, and serves the bucket "runs" until Ctrl-C. The program `weed`
is taken from the variable WEED or from the PATH; `make s3` installs it.
"""

import argparse
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

BUCKET = "runs"
HOST = "127.0.0.1"
_SERVICES = ("master", "volume", "filer", "s3")


class Server:
    """It can be stopped and started again, and keeps its objects in `folder`."""

    def __init__(self, folder: Path, port: int | None = None) -> None:
        self._weed = shutil.which(os.environ.get("WEED", "weed"))
        if self._weed is None:
            raise FileNotFoundError("SeaweedFS is not installed: use `make s3` or set WEED.")
        self._folder = folder
        flags = [f"{name}.port{kind}" for name in _SERVICES for kind in ("", ".grpc")]
        self._ports = dict(zip(flags, _free_ports(len(flags)), strict=True))
        self._ports["s3.port"] = port or self._ports["s3.port"]
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self._ports['s3.port']}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "dummy-access-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self) -> None:
        """Return once an object can be stored."""
        settings = {
            **self._ports,
            **dict.fromkeys(("ip", "ip.bind", "s3.ip.bind", "metricsIp"), HOST),
            "dir": self._folder,
            "s3.port.iceberg": 0,
            "master.telemetry": "false",
            "master.peers": "none",  # no election, which takes 20 seconds
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 64,
            "volume.preStopSeconds": 0,
            "volume.minFreeSpace": "100MiB",
        }
        command = [self._weed, "server", "-s3", *(f"-{k}={v}" for k, v in settings.items())]
        with open(self._folder / "log", "a") as log:
            self._process = subprocess.Popen(
                command, env=os.environ | self.environment, stdout=log, stderr=log, cwd=self._folder
            )
        deadline = time.monotonic() + 120
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError((self._folder / "log").read_text()[-3000:])
            time.sleep(0.2)

    def stop(self) -> None:
        """At once, as in a crash."""
        self._process.kill()
        self._process.wait()
        for name in ("filer", "s3"):
            for socket_file in Path("/tmp").glob(f"seaweedfs-*-{self._ports[f'{name}.port']}.sock"):
                socket_file.unlink(missing_ok=True)

    def _is_ready(self) -> bool:
        # A file under /buckets makes the bucket, and shows that a volume takes writes.
        url = f"http://{HOST}:{self._ports['filer.port']}/buckets/{BUCKET}/ready"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            direct.open(urllib.request.Request(url, b"1", method="PUT"), timeout=30).close()
            socket.create_connection((HOST, self._ports["s3.port"]), 1).close()
        except OSError:
            return False
        return True


def _free_ports(count: int) -> list[int]:
    """Below the range that the system lends out, so they stay free while the server is down."""
    ports, first = [], 10_000 + os.getpid() % 500 * 20
    for port in range(first, first + 2000):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind((HOST, port))
            ports.append(port)
        if len(ports) == count:
            break
    return ports


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--port", type=int, default=8333)
    port = parser.parse_args().port
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="s3-server-") as folder:
        server = Server(Path(folder), port)
        server.start()
        try:
            print(*(f"export {k}={v}" for k, v in server.environment.items()), sep="\n")
            print(f'# Use store="s3://{BUCKET}/name". Ctrl-C stops and empties it.', flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                server._process.wait()
        finally:
            server.stop()
    return 0


if __name__ == "__main__":
    sys.exit(main())
