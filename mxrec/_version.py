"""The version of the package."""

__version__ = "0.1.0"


def version() -> str:
    """The version of mxrec, as in `mxrec.__version__`."""
    return __version__
