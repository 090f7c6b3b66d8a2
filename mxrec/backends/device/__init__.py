"""The device back end: the C++ index on the host, and rows in TensorFlow variables on a device."""
