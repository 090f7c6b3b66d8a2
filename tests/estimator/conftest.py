from pathlib import Path

import tensorflow.compat.v1 as tf

if not hasattr(tf, "estimator"):
    collect_ignore = [
        p.name for p in Path(__file__).parent.glob("test_*") if p.stem != "test_import"
    ]
