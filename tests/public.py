"""Every public name, with what it stands for. As a script, it prints their signatures."""

import enum
import importlib
import inspect

PACKAGES = (
    *("mxrec", "mxrec.checkpoint", "mxrec.distributed", "mxrec.serving", "mxrec.estimator"),
    *("mxrec.keras", "mxrec.keras.layers", "mxrec.keras.callbacks", "mxrec.feature_column"),
)


def names_of(package):
    """The names that a package exports, or none where this TensorFlow cannot have it."""
    try:
        module = importlib.import_module(package)
    except ImportError:
        if package.split(".")[1] not in ("keras", "estimator"):
            raise
        return {}
    own = [n for n, v in vars(module).items() if getattr(v, "__module__", "") == package]
    names = getattr(module, "__all__", [name for name in own if not name.startswith("_")])
    return {f"{package}.{name}": getattr(module, name) for name in names}


def everything():
    return {name: value for package in PACKAGES for name, value in names_of(package).items()}


def members_of(kind):
    """The public attributes that mxrec's own classes give a class."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("mxrec")]
    return sorted({name for base in own for name in vars(base) if not name.startswith("_")})


class _Other:
    def __repr__(self):
        return "..."


def signature_of(value):
    """Without annotations, and with `...` for any default that is not a plain constant."""
    if not callable(value) or isinstance(value, enum.EnumMeta):
        return None
    plain = (type(None), bool, int, float, str)
    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.default
            if each.default is each.empty or type(each.default) in plain
            else _Other(),
        )
        for each in inspect.signature(
            value.__init__ if inspect.isclass(value) else value
        ).parameters.values()
    ]
    return inspect.Signature(parameters)


if __name__ == "__main__":
    for name, value in everything().items():
        print(f"{name}{signature_of(value) or ''}")
        for member in members_of(value) if inspect.isclass(value) else ():
            print(f"{name}.{member}{signature_of(getattr(value, member)) or ''}")
