from .hccl import hccl_ops  # noqa: F401
from .helper import helper  # noqa: F401
