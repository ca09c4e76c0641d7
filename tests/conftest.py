import gc
import os

import jax
import matplotlib
import pytest
from hypothesis import settings

# Tracing and compiling take most of the time. Sweeps choose their own level, so they are tested as users run them.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=1 {os.environ.get('XLA_FLAGS', '')}"
gc.set_threshold(200_000)
matplotlib.use("agg")
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles a program, in any thread."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Compiled programs hold memory mappings, of which a process may have only so many."""
    yield
    jax.clear_caches()
