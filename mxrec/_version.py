"""The version of the package."""

__version__ = "0.3.0"


def version() -> str:
    """The version of mxrec, as in `mxrec.__version__`.

    >>> mxrec.version() == mxrec.__version__
    True
    """
    return __version__
