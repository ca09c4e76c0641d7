"""`vmap` with the run axis last in memory.

`jax.vmap` puts runs first, so XLA's innermost loops cover a few actions or features and do not vectorise. `vmap_last`
traces the code of one run and replays it with a trailing axis on every array that differs between runs, so that each
SIMD lane carries one run. Algorithms are therefore written for a single run, and only once.

An operation without a rule in `lane_rules.py` goes through `jax.vmap`: correct, but slower.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal

from lcmdp_jax._xla import threefry
from lcmdp_jax._xla.compiler import store_in_order, tuned
from lcmdp_jax._xla.derivatives import differentiated_as
from lcmdp_jax._xla.lane_rules import by_rule
from lcmdp_jax._xla.lane_values import Shape, Value, holds_keys


def vmap_last(function: Callable[..., Any], in_axes: Sequence[Any]) -> Callable[..., Any]:
    """Like `jax.vmap(function, in_axes)`, where each axis is 0 or None."""

    def mapped(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        flags = per_run_leaves(in_axes, arguments)
        single = [_one_run(leaf) if own else leaf for leaf, own in zip(leaves, flags, strict=True)]
        program, shapes = _traced(function, *jax.tree.unflatten(structure, single))
        jaxpr, constants = program.jaxpr, len(program.consts)
        per_run = [*[False] * constants, *flags]

        def one_run(*arrays: Array) -> list[Array]:
            return jax.core.eval_jaxpr(jaxpr, arrays[:constants], *arrays[constants:])

        # The lanes keep no custom derivative, and would share out a tied maximum unevenly.
        by_vmap = jax.vmap(one_run, [0 if own else None for own in per_run])
        results = differentiated_as(by_vmap, lambda *arrays: _replay(jaxpr, per_run, arrays))(*program.consts, *leaves)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return mapped


def _one_run(array: Array) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(array)
    return jax.ShapeDtypeStruct(kind.shape[1:], kind.dtype, weak_type=kind.weak_type)


def _traced(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    with tuned(True):  # so that each `store` is a plain barrier, which the interpreter recognises
        return jax.make_jaxpr(function, return_shape=True)(*arguments)


def _replay(jaxpr: Any, per_run: Sequence[bool], arrays: Sequence[Array]) -> list[Array]:
    """Evaluate a jaxpr on its constants and arguments. Those that are `per_run`, and the results, have runs first."""
    values = [Value(jnp.moveaxis(x, 0, -1) if own else x, own) for x, own in zip(arrays, per_run, strict=True)]
    lanes = _Lanes(next(x.array.shape[-1] for x in values if x.per_run))
    return [jnp.moveaxis(lanes.widen(result), -1, 0) for result in lanes.evaluate(jaxpr, values)]


def per_run_leaves(in_axes: Sequence[Any], arguments: tuple[Any, ...]) -> list[bool]:
    """Say for each leaf of the arguments whether `in_axes` maps it."""
    flags = jax.tree.map(lambda axis: axis is not None, tuple(in_axes), is_leaf=lambda axis: axis is None)
    return jax.tree.leaves(jax.tree.broadcast(flags, arguments))


def _live(jaxpr: Any) -> list[Any]:
    """Drop the equations whose results nothing uses, before they cost tracing time."""
    needed, live = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}, []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            needed.update(atom for atom in equation.invars if not isinstance(atom, Literal))
            live.append(equation)
    return live[::-1]


def _fusing_form(equation: Any) -> Callable[..., Array] | None:
    """Return a function that equals an operation of `jax.random` on one key, and whose parts all have rules."""
    name, params = equation.primitive.name, equation.params
    if name not in ("random_fold_in", "random_split", "random_bits") or any(x.aval.shape for x in equation.invars):
        return None
    is_default = jax.config.jax_threefry_partitionable and params.get("bit_width", 32) == 32  # type: ignore[attr-defined]
    if not is_default or equation.invars[0].aval.dtype != jax.random.key_dtype(threefry.IMPLEMENTATION):
        return None
    if name == "random_fold_in":
        return threefry.fold_in
    return functools.partial(threefry.split if name == "random_split" else threefry.bits, shape=params["shape"])


def _per_run(arrays: Sequence[Array]) -> list[Value]:
    return [Value(array, True) for array in arrays]


class _Lanes(NamedTuple):
    """An interpreter of jaxprs for `width` runs at once."""

    width: int

    def run(self, program: Any, arguments: Sequence[Value]) -> list[Value]:
        return self.evaluate(program.jaxpr, [*(Value(constant, False) for constant in program.consts), *arguments])

    def evaluate(self, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def read(atom: Any) -> Value:
            return Value(atom.val, False) if isinstance(atom, Literal) else known[atom]

        equations = _live(jaxpr)
        readers = Counter(atom for equation in equations for atom in equation.invars if not isinstance(atom, Literal))
        for equation in equations:
            for atom, value in zip(equation.outvars, self.apply(equation, [*map(read, equation.invars)]), strict=True):
                known[atom] = value
                if value.costly and readers[atom] > 1:
                    value.stored()
        return [*map(read, jaxpr.outvars)]

    def widen(self, value: Value, shape: Shape | None = None) -> Array:
        return value.widened(self.width, shape)

    def apply(self, equation: Any, inputs: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params

        def bind(*arrays: Any) -> list[Array]:
            result = equation.primitive.bind(*arrays, **equation.primitive.get_bind_params(params))
            return result if equation.primitive.multiple_results else [result]

        if not any(value.per_run for value in inputs):
            return [Value.made_by(name, inputs, result) for result in bind(*(value.array for value in inputs))]
        if name in ("jit", "custom_jvp_call"):
            return self.run(params["jaxpr" if name == "jit" else "call_jaxpr"], inputs)
        if name in ("optimization_barrier", "scan", "while"):
            inputs = [Value(value.stored(), value.per_run) for value in inputs]
            if name == "optimization_barrier":
                return inputs
            return _per_run(self.scan(equation, inputs) if name == "scan" else self.loop(inputs, **params))
        if draw := _fusing_form(equation):
            return self.run(_traced(draw, *(atom.aval for atom in equation.invars))[0], inputs)
        if results := by_rule(self.width, equation, inputs, bind):
            return [Value.made_by(name, inputs, result) for result in results]
        results = self.by_vmap(bind, inputs)
        gathered = name in ("gather", "dynamic_slice") and not holds_keys(results[0])
        return _per_run([store_in_order(results[0])] if gathered else results)

    def by_vmap(self, function: Callable[..., list[Array]], inputs: list[Value]) -> list[Array]:
        axes = [-1 if value.per_run else None for value in inputs]
        return jax.vmap(function, axes, out_axes=-1)(*(value.stored() for value in inputs))

    def scan(self, equation: Any, inputs: list[Value]) -> list[Array]:
        # Ranks tell carries from stacked values in every JAX version; the parameters that say so change.
        body = equation.params["jaxpr"]
        carries = sum(x.aval.ndim == y.ndim for x, y in zip(equation.outvars, body.out_avals, strict=True))
        end = sum(x.aval.ndim == y.ndim for x, y in zip(equation.invars, body.in_avals, strict=True))
        constants, initial, stacked = inputs[: end - carries], inputs[end - carries : end], inputs[end:]

        def step(carry: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
            current = [Value(array, value.per_run) for array, value in zip(slices, stacked, strict=True)]
            results = [*map(self.widen, self.run(body, [*constants, *_per_run(carry), *current]))]
            return results[:carries], results[carries:]

        options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
        final, outputs = lax.scan(step, [*map(self.widen, initial)], [value.array for value in stacked], **options)
        return [*final, *outputs]

    def loop(
        self, inputs: list[Value], cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int
    ) -> list[Array]:
        """Turn until every run has ended. A run that ends early keeps its values."""
        split = cond_nconsts + body_nconsts

        def running(carry: list[Array]) -> Array:
            return self.widen(self.run(cond_jaxpr, [*inputs[:cond_nconsts], *_per_run(carry)])[0])

        def turn(loop: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            mask, carry = loop
            results = self.run(body_jaxpr, [*inputs[cond_nconsts:split], *_per_run(carry)])
            masks = functools.partial(self.widen, Value(mask, True))
            carry = [
                lax.select(masks(new.shape), self.widen(new), old) for new, old in zip(results, carry, strict=True)
            ]
            return running(carry), carry

        initial = [*map(self.widen, inputs[split:])]
        return lax.while_loop(lambda loop: loop[0].any(), turn, (running(initial), initial))[1]
