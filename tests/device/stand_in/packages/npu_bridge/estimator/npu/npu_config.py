import tensorflow.compat.v1 as tf


def decorator_tf_session(func):
    def with_optimizer(self, target="", graph=None, config=None):
        config = config or tf.ConfigProto()  # The caller's own is changed in place.
        rewrites = config.graph_options.rewrite_options
        if "NpuOptimizer" not in [entry.name for entry in rewrites.custom_optimizers]:
            rewrites.custom_optimizers.add(name="NpuOptimizer")
            rewrites.memory_optimization = rewrites.OFF
        rewrites.remapping = rewrites.OFF
        config.allow_soft_placement = True
        func(self, target, graph, config)

    return with_optimizer
