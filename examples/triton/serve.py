"""Runs NVIDIA's Triton server on a CPU, with a model that follows a trainer's folder.

pip install --no-deps nvidia-pytriton
python examples/movielens_live.py build/live
python examples/triton/serve.py build/live/export build/live/run [port]

The package is there for the server that it contains. In one of Triton's containers, install mxrec,
set the two variables that `model.py` reads, and pass `models` as the model repository.
"""

from __future__ import annotations

import importlib.util
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

if len(sys.argv) not in (3, 4):
    raise SystemExit(__doc__)
export_dir, save_path, port = [*sys.argv[1:], "8000"][:3]
package = importlib.util.find_spec("pytriton")
if package is None or package.origin is None:
    raise SystemExit("The server comes from PyTriton: pip install --no-deps nvidia-pytriton")
triton = Path(package.origin).parent / "tritonserver"

# The back end starts a Python of its own, which must be this one, with this one's packages.
stubs = triton / "python_backend_stubs" / sysconfig.get_python_version()
libraries = [sysconfig.get_config_var("LIBDIR"), triton.parents[1] / "nvidia_pytriton.libs"]
environment = {
    **os.environ,
    "EXPORT_DIR": export_dir,
    "SAVE_PATH": save_path,
    "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
    "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
}

with tempfile.TemporaryDirectory() as backends:
    Path(backends, "python").mkdir()
    for file in [*(triton / "backends" / "python").iterdir(), *stubs.iterdir()]:
        Path(backends, "python", file.name).symlink_to(file)
    command = [
        str(triton / "bin" / "tritonserver"),
        f"--model-repository={Path(__file__).parent / 'models'}",
        f"--backend-directory={backends}",
        *("--http-address=127.0.0.1", f"--http-port={port}"),
        *("--allow-grpc=false", "--allow-metrics=false"),
    ]
    with subprocess.Popen(command, env=environment) as server:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: server.terminate())
raise SystemExit(server.returncode)
