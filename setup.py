"""Builds mxrec._core, which is both the TensorFlow op library and the Python bindings.

TensorFlow is not needed here: the ops find its C API when they are loaded.
"""

import os
import shutil
import sysconfig
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import setup

FLAGS = [
    "-O3",
    "-g0",
    "-pthread",
    # Results must have the same bits on every machine, so nothing may be fused or reordered. The
    # other two let square roots and selects vectorize, and change no value.
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
]

# A folder for the objects, by which several builds of the same sources compile the core only once.
OBJECTS = os.environ.get("MXREC_BUILD_OBJECTS")


def needs_recompile(compiled: str, source: str) -> bool:
    """Whether an object that exists must be made again. Only the bindings depend on the Python."""
    return not OBJECTS or source.startswith("cpp/python/")


class BuildCore(build_ext):
    def run(self) -> None:
        for variable in ("CC", "CXX"):
            program = (os.environ.get(variable) or sysconfig.get_config_var(variable)).split()[0]
            if shutil.which(program) is None:
                raise SystemExit(
                    f"mxrec needs a C++17 compiler, and `{program}` was not found. Install g++ "
                    f"7.3 or later (on Debian: apt-get install g++), or name one in {variable}."
                )
        self.build_temp = OBJECTS or self.build_temp
        super().run()


with ParallelCompile("MXREC_BUILD_JOBS", needs_recompile=needs_recompile):
    setup(
        ext_modules=[
            Pybind11Extension(
                "mxrec._core",
                sorted(set(glob("cpp/**/*.cc", recursive=True)) - set(glob("cpp/tests/*.cc"))),
                depends=glob("cpp/**/*.h", recursive=True) + glob("cpp/**/*.inc", recursive=True),
                include_dirs=["cpp"],
                cxx_std=17,
                extra_compile_args=FLAGS,
                extra_link_args=["-pthread"],
                libraries=["dl"],
            )
        ],
        cmdclass={"build_ext": BuildCore},
    )
