# This name hides the folder `compat`, which the import has already loaded as a module.
from npu_device._api import compat  # noqa: F401
