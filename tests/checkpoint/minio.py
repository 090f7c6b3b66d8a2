"""A MinIO server on loopback, and the environment in which every S3 client reaches only that."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[2]


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    """Keeps its objects in `folder`, also when it is stopped and started again."""

    def __init__(self, folder):
        self._folder, self._process = folder, None
        self.port, self.user, self.password = _free_port(), "tester", secrets.token_hex(12)

    def start(self):
        search = os.pathsep.join([os.environ.get("PATH", ""), str(ROOT / "build/minio/bin")])
        program = shutil.which("minio", path=search)
        assert program, "minio is neither on PATH nor in build/minio/bin"
        settings = {
            "HOME": str(self._folder),
            "MINIO_ROOT_USER": self.user,
            "MINIO_ROOT_PASSWORD": self.password,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CI_CD": "on",  # Spares gigabytes of buffers.
            "MINIO_SCANNER_SPEED": "slowest",
        }
        address = f"127.0.0.1:{self.port}"
        command = [program, "server", "--quiet", "--address", address, str(self._folder / "data")]
        self._process = subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 120
        while not self._is_ready():
            assert self._process.poll() is None and time.monotonic() < deadline, "MinIO failed"
            time.sleep(0.05)

    def _is_ready(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as s:
            s.sendall(b"GET /minio/health/cluster HTTP/1.0\r\n\r\n")
            return b" 200 " in s.recv(64)
        return False

    def stop(self):
        """As a crash would."""
        self._process.kill()
        self._process.wait()

    def environment(self, port=None):
        """For clients. They try each request once, so that a failure costs no time."""
        endpoint = f"http://127.0.0.1:{port or self.port}"
        return {
            "AWS_ACCESS_KEY_ID": self.user,
            "AWS_SECRET_ACCESS_KEY": self.password,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "AWS_ENDPOINT_URL": endpoint,
            "NO_PROXY": "127.0.0.1,localhost",
            "no_proxy": "127.0.0.1,localhost",
            # Python 3.7's botocore knows no AWS_ENDPOINT_URL, so fsspec's own setting is there too.
            "FSSPEC_CONFIG_DIR": self._settings_for(endpoint),
            # TensorFlow 1.15 has a client of its own.
            "S3_ENDPOINT": endpoint[len("http://") :],
            "S3_USE_HTTPS": "0",
        }

    def _settings_for(self, endpoint):
        folder = self._folder / f"fsspec-{endpoint.rpartition(':')[2]}"
        folder.mkdir(exist_ok=True)
        settings = {"s3": {"client_kwargs": {"endpoint_url": endpoint}}}
        (folder / "s3.json").write_text(json.dumps(settings))
        return str(folder)

    @contextlib.contextmanager
    def reached(self, port=None):
        """Points this process, and those that it starts, at the server or at a proxy's port."""
        import fsspec.config

        environment = self.environment(port)
        settings = json.loads(Path(environment["FSSPEC_CONFIG_DIR"], "s3.json").read_text())
        with mock.patch.dict(os.environ, environment), mock.patch.dict(
            fsspec.config.conf, settings
        ):
            yield fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)


@contextlib.contextmanager
def serving(folder):
    server = Server(Path(folder))
    try:
        server.start()
        yield server
    finally:
        if server._process:
            server.stop()
