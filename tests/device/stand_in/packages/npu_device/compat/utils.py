"""Its folder has no `__init__.py`, so the module `npu_device.compat` holds no `enable_v1`."""
