import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import lcmdp_jax as lc
from lcmdp_jax.core import random
from lcmdp_jax.core.numerics import Compensated, softmax_policy
from lcmdp_jax.core.products import apply_weights, inner, weighted_sum

categorical = jax.jit(jax.vmap(random.categorical, (None, 0)))


def test_threefry_is_the_cipher_of_jax():
    key = jax.random.key(20250214)
    ours = random.threefry(jax.random.key_data(key), jnp.uint32(0), jnp.uint32(77))
    np.testing.assert_array_equal(ours, jax.random.key_data(jax.random.fold_in(key, 77)))


@given(st.sampled_from([2, 5, 13, 100, 157]), st.integers(0, 10**6))
def test_an_impossible_outcome_is_never_drawn(size, seed):
    rng = np.random.default_rng(seed)
    row = rng.random(size) * (rng.random(size) < 0.4)
    row[rng.integers(size)] = 0.5
    row = (row / row.sum() * (1 - 1e-5)).astype(np.float32)
    edges = np.resize(np.cumsum(row), 200)
    draws = np.concatenate([[0, 1 - 2**-24], edges, np.nextafter(edges, 0)]).astype(np.float32)
    assert (row[categorical(row, draws)] > 0).all()


@pytest.mark.parametrize("size", [3, 29, 157])
def test_outcomes_are_drawn_with_their_probabilities(size):
    row = np.random.default_rng(size).dirichlet(np.ones(size))
    drawn = categorical(row, (np.arange(50_000) + 0.5) / 50_000)
    np.testing.assert_allclose(np.bincount(drawn, minlength=size) / 50_000, row, atol=5e-5)


def test_a_compensated_total_does_not_stall():
    total = lax.fori_loop(
        0, 3_000_000, lambda _, total: total.add(jnp.float32(0.1)), Compensated.starting_at(jnp.float32(0))
    )
    assert total.value == pytest.approx(300_000, rel=1e-6)


def test_a_very_cold_softmax_is_a_distribution():
    policy, entropy = jax.jit(lambda q: softmax_policy(q + 3e4 * q[::-1], 1e-7))(jnp.linspace(0, 99, 12).reshape(4, 3))
    np.testing.assert_allclose(policy, np.eye(3)[[2] * 4])
    np.testing.assert_allclose(entropy, 0, atol=1e-6)


@pytest.mark.parametrize("size", [1, 5, 17, 64, 331])
def test_products_of_any_length_agree_with_numpy(size):
    rng = np.random.default_rng(size)
    vector, rows, table = (rng.normal(size=(*shape, size)).astype(np.float32) for shape in ((), (2,), (4, 3)))
    for found, expected in (
        (inner(vector, table), table @ vector),
        (inner(table, vector), table @ vector),
        (inner(vector, vector), vector @ vector),
        (weighted_sum(vector, table.T), (table @ vector).T),
        (apply_weights(vector, table), table @ vector),
        (apply_weights(rows, table), np.einsum("md,sad->msa", rows, table)),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("algorithm", [lc.OPSE(), lc.BernsteinOPSE()])
def test_every_matrix_product_asks_for_full_precision(algorithm):
    cmdp = lc.linear_cmdp(**reference.linear())
    text = jax.jit(lambda key: lc.simulate(algorithm, cmdp, key, 5)).lower(jax.random.key(0)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_importing_changes_no_jax_setting_and_the_command_line_needs_no_jax():
    program = """
import sys, lcmdp_jax.cli.commands
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
import lcmdp_jax as lc
[getattr(lc, name) for name in lc.__all__]
assert all(jax.config.values[name] == value for name, value in before.items())
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
