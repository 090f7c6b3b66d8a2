"""All that is particular to Ascend: its environment, its TensorFlow adapter, and HCCL."""
