"""Counts what JAX compiles."""

from contextlib import contextmanager

import jax


@contextmanager
def compilations(function):
    """A list, which grows by one whenever a function of that name is compiled."""
    names = []

    def listen(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration") and fun_name == f"jit({function})":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
