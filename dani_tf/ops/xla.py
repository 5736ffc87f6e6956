"""XLA compilation of eager calls."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def compile_with_xla(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile eager calls of `function`, once for each combination of shapes.

    XLA fuses the gathers of an interpolation into one loop, which is over ten times faster. Inside a graph the plain
    operations are traced instead, because a server that loads the SavedModel may have no XLA.
    """
    compiled = tf.function(function, jit_compile=True, autograph=False)
    # One trace for each shape is intended, so TensorFlow's retracing warning is suppressed.
    tf.get_logger().addFilter(lambda record: f"{function!r} triggered" not in record.getMessage())

    @functools.wraps(function)
    def call_function(*arguments: Any) -> Any:
        return compiled(*arguments) if tf.executing_eagerly() else function(*arguments)

    return call_function
