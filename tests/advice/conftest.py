from tests.environment import IS_NEWEST, TENSORFLOW

collect_ignore = [] if IS_NEWEST else ["test_keras.py", "test_ranks.py"]
# The newest TensorFlow has no Estimators.
collect_ignore += [] if TENSORFLOW == (2, 6) else ["test_estimator.py"]
