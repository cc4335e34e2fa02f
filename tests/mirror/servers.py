"""Two real S3 servers on the loopback address, with made-up keys."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests import processes

KEY, SECRET = "dummy-key", "dummy/secret"


def environment(endpoint):
    """No file or service of the machine's may supply credentials or an endpoint."""
    return {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_MAX_ATTEMPTS": "1",
        "no_proxy": "127.0.0.1",
    }


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Server:
    def __init__(self, folder):
        pytest.importorskip("s3fs")
        if not shutil.which(self.program):
            pytest.skip(f"this test needs {self.program} on PATH as its S3 server; .ci/run installs it")
        self.folder, (self.port, *self.other_ports) = folder, free_ports(8)
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.url = f"s3://{KEY}:{SECRET}@bucket/run?endpoint_url={self.endpoint}"

    def start(self):
        with (self.folder / "server.log").open("ab") as log:
            self.process = subprocess.Popen([self.program, *map(str, self.arguments())], stderr=log, cwd=self.folder)
        processes.wait_for(self._listens)

    def _listens(self):
        assert self.process.poll() is None, (self.folder / "server.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def client(self):
        """s3fs as it comes."""
        import s3fs

        return s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=self.endpoint, skip_instance_cache=True)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Rclone(Server):
    """Serves the folder `served`, in which tests can look at the objects."""

    program = "rclone"

    def arguments(self):
        (self.folder / "served/bucket").mkdir(parents=True, exist_ok=True)
        options = ["--addr", f"127.0.0.1:{self.port}", "--auth-key", f"{KEY},{SECRET}", "--config", ""]
        return ["serve", "s3", "served", *options, "--cache-dir", "cache"]


class SeaweedFS(Server):
    """Has keys with fewer rights: `narrow` for one prefix, and `reader`."""

    program = "weed"

    @property
    def narrow_url(self):
        return self.url.replace(f"{KEY}:", "narrow:").replace("/run?", "/team/run?")

    def arguments(self):
        narrow = [f"{action}:bucket/team/run/*" for action in ("Read", "Write", "List")]
        rights = {KEY: ["Admin"], "narrow": narrow, "reader": ["Read", "List"]}
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
            for key, actions in rights.items()
        ]
        (self.folder / "keys.json").write_text(json.dumps({"identities": identities}))
        names = [f"{part}.{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("port", "port.grpc")]
        ports = [f"-{name}={port}" for name, port in zip(names, [self.port, *self.other_ports], strict=True)]
        private = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
        small = ["-master.volumeSizeLimitMB=256", "-volume.max=20", "-volume.minFreeSpace=0"]
        quick = ["-master.electionTimeout=100ms", "-master.heartbeatInterval=50ms"]
        return ["server", "-dir=.", "-s3", "-s3.config=keys.json", *ports, *private, *small, *quick]

    def kill(self):
        super().kill()
        for port in (self.port, *self.other_ports):
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()
