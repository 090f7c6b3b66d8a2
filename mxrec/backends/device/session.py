"""The session settings that Ascend's adapter needs for a graph with tables."""

from __future__ import annotations

import logging

import tensorflow.compat.v1 as tf

from mxrec.backends.device import adapter
from mxrec.runtime import ascend

_LOG = logging.getLogger("mxrec")
_OPTIMIZER = "NpuOptimizer"


def host_config() -> tf.ConfigProto:
    """The config of a session that runs nothing on a GPU or NPU.

    Once the adapter is imported, it sends every session to the NPU that does not opt out.
    """
    config = tf.ConfigProto(device_count={"GPU": 0})
    if ascend.installed_adapter():
        optimizer = config.graph_options.rewrite_options.custom_optimizers.add(name=_OPTIMIZER)
        optimizer.parameter_map["use_off_line"].b = False
    return config


def amend_config(config: tf.ConfigProto, ranks: int) -> None:
    """Turns on the adapter's mixed mode, in place. Without the adapter it changes nothing."""
    if not adapter.in_use():
        return
    adapter.load()
    rewrites = config.graph_options.rewrite_options
    rewrites.remapping = rewrites.OFF
    rewrites.memory_optimization = rewrites.OFF  # The value that the adapter's manual asks for.
    present = [entry for entry in rewrites.custom_optimizers if entry.name == _OPTIMIZER]
    for optimizer in present or [rewrites.custom_optimizers.add(name=_OPTIMIZER)]:
        options = optimizer.parameter_map
        if "mix_compile_mode" in options and not options["mix_compile_mode"].b:
            _LOG.warning("session_config: mix_compile_mode is now on, as the index is on the host")
        if "iterations_per_loop" in options and options["iterations_per_loop"].i > 1:
            _LOG.warning(
                "session_config: iterations_per_loop was %d and is now 1, as each step needs the "
                "host. One run is now one step: count steps and runs alike",
                options["iterations_per_loop"].i,
            )
        options["use_off_line"].b = True
        options["mix_compile_mode"].b = True
        options["iterations_per_loop"].i = 1
        # How many ids a rank owns changes with each batch. Profiles of shapes exclude this mode.
        if ranks > 1 and "compile_dynamic_mode" not in options and "dynamic_dims" not in options:
            options["compile_dynamic_mode"].b = True
