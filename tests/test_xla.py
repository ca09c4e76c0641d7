"""The tuning changes no result: the lanes are `jax.vmap`, and everything runs without them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import lcmdp_jax as lc
from lcmdp_jax._xla import compiler, tiles
from lcmdp_jax._xla.exponential import exp_of_non_positive
from lcmdp_jax._xla.lanes import vmap_last
from lcmdp_jax._xla.packing import packed
from lcmdp_jax._xla.tiles import tile_width
from lcmdp_jax.core.numerics import entry, pick
from lcmdp_jax.core.products import inner, weighted_sum


def draws(x, shared, i):
    key = jax.random.fold_in(jax.random.key(7), i)
    first, second = jax.random.split(key)
    other_cipher = jax.random.fold_in(jax.random.key(7, impl="rbg"), i)
    return (
        jax.random.normal(first, (3, 2)),
        jax.random.categorical(second, x),
        jax.random.bits(key, (2,), jnp.uint8),
        jax.random.key_data(jax.vmap(jax.random.fold_in)(jax.random.split(key), jnp.arange(2))),
        jax.random.key_data(other_cipher),
    )


OPERATIONS = {
    "reductions": lambda x, shared, i: (x.sum(0), x.max(1), x.min(), (x > 0).any(0), x[:5].argmax(0), x.argmax(0)),
    "products": lambda x, shared, i: (
        inner(x, shared),
        weighted_sum(x[:, 0], shared),
        x.T @ x,
        jnp.einsum("ab,ab->a", x, x),
    ),
    "large product": lambda x, shared, i: inner(x, jnp.tile(shared, (5, 1))),
    "indexing": lambda x, shared, i: (pick(x, i, 1), pick(x, i), pick(shared, i, 1), x[i, i], x.at[i].add(1), x[::-2]),
    "entries": lambda x, shared, i: (
        entry(x, i, i),
        entry(x[:6, :4], i, i // 2),
        entry(shared.reshape(29, 7, 1)[:3], i // 2, i),
        lax.map(lambda step: entry(x, step, i), jnp.arange(3)),
    ),
    "shapes": lambda x, shared, i: (jnp.stack([x, shared], 1), jnp.concatenate([shared, x]).T, jnp.pad(x, 1).ravel()),
    "scan": lambda x, shared, i: lax.scan(
        lambda c, y: (c * 0.5 + y[0] * y[1], c + i), shared[0], (x, shared), reverse=True
    ),
    "while": lambda x, shared, i: lax.while_loop(lambda c: c[0] < i, lambda c: (c[0] + 1, c[1] + x), (0, shared)),
    "others": lambda x, shared, i: (jnp.sort(x), jnp.cumsum(x, 0), lax.cond(i > 2, jnp.sin, jax.nn.softmax, x), shared),
    "random": draws,
    "not a number": lambda x, shared, i: (
        jnp.log(x[:9]).argmax(0),
        jnp.log(x).argmax(1),
        jnp.log(x).max(1),
        jnp.where(x > 0, -jnp.inf, jnp.nan).argmax(1),
    ),
    "other types": lambda x, shared, i: (
        (x > 1) @ (shared > 1).T,
        (9 * x).astype(jnp.int8).T @ (9 * x).astype(jnp.int8),
        (jnp.ones(300, jnp.bfloat16) @ jnp.full((300, 2), i + 1, jnp.bfloat16)).astype(float),
        (x + 1j * shared).sum(0),
    ),
}


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for found, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", OPERATIONS)
def test_vmap_last_agrees_with_vmap(name):
    rng = np.random.default_rng(0)
    x, shared = (rng.normal(size=shape).astype(np.float32) for shape in ((6, 29, 7), (29, 7)))
    both = jax.jit(lambda *inputs: [each(OPERATIONS[name], (0, None, 0))(*inputs) for each in (vmap_last, jax.vmap)])
    with jax.default_matmul_precision("highest"):
        assert_same(*both(x, shared, np.arange(6)))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvps(lambda tangent, result, x: 3 * tangent)

# Each maps two square tables and an index, which may be out of range, to another table. Whole numbers keep every sum
# exact, so that ties are common and break the same way in any order.
STEPS = [
    lambda a, b, i: a - 2 * b,
    lambda a, b, i: a @ b,
    lambda a, b, i: jnp.einsum("ij,ij->j", a, b) + a,
    lambda a, b, i: jnp.einsum("ij,ki->jk", a, b),
    lambda a, b, i: jnp.tensordot(a, b) + b,
    lambda a, b, i: 1.0 * ((a > 0) @ (b > 1)),
    lambda a, b, i: a.max(0) - b.min(1, keepdims=True),
    lambda a, b, i: a.sum(1) + b.max() * (a > b).all(0) + b,
    lambda a, b, i: a.argmax(0) + b.argmin(1)[:, None] + 0.0,
    lambda a, b, i: jnp.where(b > 2, jnp.nan, a).argmax(1) + b,
    lambda a, b, i: jnp.where(a > b, a.T, b[::-1]),
    lambda a, b, i: jnp.concatenate([a, b], 1)[:, ::2],
    lambda a, b, i: jnp.stack(jnp.split(a, len(a))[::-1], 2).reshape(a.shape),
    lambda a, b, i: lax.pad(a, b[0, 0], [(1, -1, 0), (0, 1 - len(a), 1)]),
    lambda a, b, i: a[i] + b[:, i - 2, None],
    lambda a, b, i: lax.dynamic_slice(a, (i, 1), (2, 1)).sum() + b,
    lambda a, b, i: a.at[i].add(b[0]).at[:, 0].set(i),
    lambda a, b, i: jnp.take_along_axis(a, b.argsort(1), 1),
    lambda a, b, i: jnp.cumsum(a, 1),
    lambda a, b, i: lax.scan(lambda total, row: (total + row, total), b[0], a, reverse=True)[1],
    lambda a, b, i: lax.fori_loop(0, i, lambda n, table: table.T + n * b, a),
    lambda a, b, i: lax.switch(i, [jnp.negative, jnp.transpose, lambda table: table * b], a),
    lambda a, b, i: straight_through(a / 4) + jax.nn.relu(b),
    lambda a, b, i: jax.checkpoint(jax.jit(jnp.multiply))(a, lax.stop_gradient(b)),
    lambda a, b, i: a + jax.random.randint(jax.random.fold_in(jax.random.key(1), i), a.shape, 0, 4),
]


def check_random_program(seed):
    rng = np.random.default_rng(seed)
    size, order = rng.choice([2, 3, 5, 18]), rng.permutation(len(STEPS))[:9]
    operands, which_index = [rng.integers(3 + made, size=2) for made in range(9)], rng.integers(2, size=9)

    def program(own, other, shared, *indices):
        tables = [own, other, shared]
        for step, (left, right), index in zip(order, operands, which_index, strict=True):
            table = STEPS[step](tables[left], tables[right], indices[index])
            tables.append(table - lax.stop_gradient(7 * jnp.round(table / 7)))
        return tables

    tables = [rng.integers(-3, 4, (*runs, size, size)).astype(np.float32) for runs in ((5,), (5,), ())]
    indices = rng.integers(-2, size + 2, 5), rng.integers(size)

    def outcome(mapper, tables, indices):
        def mapped(*own):
            return mapper(program, (0, 0, None, 0, None))(*own, *indices)

        return mapped(*tables), jax.jvp(mapped, tables, [table.mT for table in tables])[1]

    assert_same(*jax.jit(lambda *inputs: [outcome(each, *inputs) for each in (vmap_last, jax.vmap)])(tables, indices))


@pytest.mark.parametrize("seed", range(10))
def test_a_random_program_and_its_derivative_agree_with_vmap(seed):
    check_random_program(seed)


class Leaning(lc.Algorithm):
    """Takes action 0 with probability 0.5, whose derivative in `lean` is 1.5 by a custom rule."""

    lean: float

    def init(self, task):
        return ()

    def plan(self, task, state):
        first = 0.5 * straight_through(self.lean)
        return lc.Decision(jnp.array([[[first, 1 - first]]])), state

    def update(self, task, state, trajectory):
        return state


def one_step():
    return lc.tabular_cmdp(transitions=[[[1], [1]]], reward=[[1, 0]], cost=[[0, 0]], budget=1, horizon=1)


def test_a_custom_derivative_survives_a_wide_vmap_of_simulate():
    cmdp, ones = one_step(), jnp.ones(64)

    def reward(lean):
        return lc.simulate(Leaning(lean=lean), cmdp, jax.random.key(0), 2).reward

    found = jax.jvp(jax.vmap(reward), [ones], [jnp.arange(64.0)])
    np.testing.assert_allclose(found, [np.full((64, 2), 0.5), np.outer(np.arange(64), [1.5, 1.5])])
    np.testing.assert_allclose(jax.vmap(jax.jacfwd(reward))(ones), 1.5)


def test_the_switch_avoids_the_lanes_in_every_thread(monkeypatch):
    def broken(*arguments):
        raise AssertionError("the lanes were used")

    cmdp, keys = one_step(), jax.random.split(jax.random.key(0), 64)
    mapped = jax.vmap(lambda key: lc.simulate(lc.Uniform(), cmdp, key, 3).regret)
    tuned = reference.sweep(lc.Uniform(), cmdp, seeds=64, episodes=3)
    monkeypatch.setattr(tiles, "vmap_last", broken)
    with lc.plain_vmap():
        np.testing.assert_array_equal(lc.jit(mapped)(keys), tuned.regret)
        assert reference.sweep(lc.Uniform(), cmdp, seeds=64, episodes=3).equals(tuned)
        assert reference.sweep(Leaning(lean=1.0), cmdp, seeds=64, episodes=3).regret.equals(tuned.regret)
    with pytest.raises(AssertionError, match="the lanes were used"):
        mapped(keys)


def test_the_fast_exponential_agrees_with_float64():
    values = -np.append(np.linspace(0, 80, 100_001), [100, 1e9, np.inf, np.nan]).astype(np.float32)
    found, expected = jax.jit(exp_of_non_positive)(values), np.exp(values.astype(float))
    # Rounding the argument alone moves the result by this much.
    assert (abs(found[:-4] / expected[:-4] - 1) < 1.2e-7 * (1 - values[:-4])).all()
    np.testing.assert_array_equal([found[0], *found[-4:]], [1, 0, 0, 0, np.nan])


def test_an_option_that_xla_has_dropped_is_left_out(monkeypatch):
    known = tuple(compiler._CPU_OPTIONS.items())
    monkeypatch.setitem(compiler._CPU_OPTIONS, "xla_cpu_no_such_option", True)
    assert lc.jit(jnp.square)(3.0) == 9
    assert compiler._accepted(tuple(compiler._CPU_OPTIONS.items())) == known


@given(st.integers(1, 10**5), st.integers(300, 10**7), st.booleans())
def test_tiles_are_vectors_with_little_padding(runs, run_bytes, tuned):
    width = tile_width(runs, run_bytes, tuned=tuned)
    assert width == 1 or width % 16 == 0
    assert -(-runs // width) * width <= 1.5 * runs + 32


def test_packing_keeps_every_value_in_each_precision_and_leaks_no_tracer():
    task, opse = lc.linear_cmdp(**reference.linear(states=500)).task, lc.OPSE(c_u=[0.1, 0.2, 0.3], kappa=0.1)
    with jax.checking_leaks():
        jax.jit(
            lambda scale: packed(opse).unpacked().kappa * packed(task.replace_unchecked(noise=scale)).unpacked().noise
        )(1.0)
    for found, expected in zip(jax.tree.leaves(packed(task).unpacked()), jax.tree.leaves(task), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert packed(opse).unpacked().kappa == np.float32(0.1)
    with jax.enable_x64(True):
        assert packed(opse).unpacked().c_u.tolist() == [0.1, 0.2, 0.3]
