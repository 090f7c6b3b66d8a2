from npu_device.npu_device import enable_v1  # noqa: F401

from . import v1  # noqa: F401
