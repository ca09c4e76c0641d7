import gc
import os
import sys

import jax
import matplotlib
import matplotlib.pyplot as plt
import pytest
from hypothesis import settings

from lcmdp_jax.cli import commands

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


@pytest.fixture
def always_sparse(monkeypatch):
    """Hold even a small or full table as a sparse matrix."""
    monkeypatch.setattr("lcmdp_jax.construct.layouts._FEWEST_FOR_SPARSE", 0)
    monkeypatch.setattr("lcmdp_jax.construct.layouts._DENSEST_FOR_SPARSE", 1)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture
def lcmdp(monkeypatch, capsys, tmp_path):
    """Run the command line in an empty folder, and return its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    for name in ("JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "TF_CPP_MIN_LOG_LEVEL"):
        monkeypatch.setenv(name, "0")  # so that the command's own values are not left behind

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lcmdp", *arguments])
        with pytest.raises(SystemExit) as ended:
            commands.main()
        return ended.value.code or 0, "".join(capsys.readouterr())

    return run
