import tensorflow.compat.v1 as tf

collect_ignore = (
    [] if hasattr(tf, "estimator") else ["test_example.py", "test_modes.py", "test_ranks.py"]
)
