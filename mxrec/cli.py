"""The `mxrec` command. Its status is 0 for success, 1 for a failure and 2 for wrong usage."""

from __future__ import annotations

import argparse
import os
import re
import sys
from typing import NoReturn, Sequence

from mxrec._version import __version__
from mxrec.checkpoint.importing import command as importing
from mxrec.commands import arguments as of_tables


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status = _run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # As under `| head`. Python flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"mxrec: {_for_a_terminal(str(error))}", file=sys.stderr)
        return 1
    except MemoryError as error:
        cause = f" ({error})" if str(error) else ""
        print(f"mxrec: out of memory{cause}; free some, or raise the limit", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _for_a_terminal(message: str) -> str:
    from mxrec.config import checks  # It imports NumPy, which `--help` does without.

    return checks.printable(checks.without_secrets(message))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Its messages quote the arguments, of which one may be an address without its scheme."""
        super().error(re.sub(r"[^\s'\"]*@", "***@", _for_a_terminal(message)))


def _run(arguments: argparse.Namespace) -> int:
    """Imports only what the command needs: `--help` not even NumPy, and the doctor TensorFlow."""
    if arguments.command == "doctor":
        from mxrec import compat  # noqa: F401 (it says what to install)

        # isort: split
        from mxrec import doctor

        return doctor.run(arguments.config)
    if arguments.command == "import":
        return importing.run(arguments)
    if arguments.command == "push":
        from mxrec.serving.push import push

        return push(arguments)
    return of_tables.run(arguments)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("mxrec", description="Tools for mxrec's embedding tables.")
    parser.add_argument("--version", action="version", version=f"mxrec {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    of_tables.add_commands(commands)
    purpose = "write a checkpoint from another library's"
    importing.add_arguments(
        commands.add_parser("import", help=purpose, description=f"import: {purpose}.")
    )
    push = commands.add_parser(
        "push",
        help="keep running servers at a checkpoint folder's latest step",
        description="push: keep the servers that speak TensorFlow Serving's predict API "
        "at a folder's latest step. Their model must be an export with updatable=True.",
    )
    push.add_argument("folder", help="the folder that was given to save, or a Saver's prefix")
    push.add_argument(
        "urls",
        nargs="+",
        metavar="URL",
        help="one for each server: http://HOST:PORT/v1/models/NAME or grpc://HOST:PORT/NAME",
    )
    push.add_argument(
        "--no-dense",
        dest="dense",
        action="store_false",
        help="send rows alone, and no dense weights",
    )
    push.add_argument("--once", action="store_true", help="end when all have the latest step")
    push.add_argument(
        "--poll-secs", type=float, default=0.5, metavar="S", help="between looks (default: 0.5)"
    )
    examine = commands.add_parser("doctor", help="check that this installation trains a table")
    examine.add_argument("--config", metavar="FILE", help="the TOML file for mxrec.init")
    return parser
