from npu_device.compat import utils  # noqa: F401
