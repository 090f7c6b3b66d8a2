import subprocess
import sys

from tests.environment import ROOT


def test_a_python_without_tensorflow_is_told_what_to_install():
    without_packages = [sys.executable, "-S", "-E", "-c", "import mxrec"]
    error = subprocess.run(without_packages, cwd=ROOT, capture_output=True, text=True).stderr
    assert "ModuleNotFoundError: mxrec needs TensorFlow" in error
    assert "`pip install tensorflow`" in error and "tensorflow-cpu==2.6.5" in error
