"""Where a sweep's problems come from: a list, or a function that draws one for each seed."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lcmdp_jax.contract.algorithm import Algorithm
from lcmdp_jax.core.pytree import in_working_precision, stack
from lcmdp_jax.core.random import instance_key
from lcmdp_jax.problems.assumptions import check_values
from lcmdp_jax.problems.cmdp import CMDP
from lcmdp_jax.problems.protocols import Problem
from lcmdp_jax.simulation.loop import checked_problem, optimum_of
from lcmdp_jax.sweeps.identity import program_digest

Settings = dict[str, Any]


class Instance(NamedTuple):
    problem: Problem
    optimal_value: Any


def check_drawn(problems: Problem, seeds: np.ndarray, algorithms: Iterable[Algorithm]) -> None:
    """Run the checks that tracing skipped on a stack of problems."""
    checks = [check for each in algorithms for check in each.assumptions()]
    try:
        check_values(problems)
    except ValueError:
        checks.insert(0, check_values)  # again for each, to name the seed
    problems = jax.device_get(problems)
    for lane, seed in enumerate(seeds if checks else ()):
        problem = jax.tree.map(operator.itemgetter(lane), problems)
        try:
            for check in checks:
                check(problem)
        except ValueError as error:
            raise ValueError(f"in the problem of seed {seed}, {error}") from error


def _own_settings(problem: Problem) -> list[str]:
    kind = problem.constraint.kind
    return [kind, "noise"] if kind in ("threshold", "budget") else ["noise"]


def _adjust(problem: Problem, settings: Settings) -> Instance:
    problem = in_working_precision(problem)
    for name in ("threshold", "budget"):
        if name in settings:
            problem = problem.with_limit(settings[name])
    if "noise" in settings:
        problem = problem.with_noise(jnp.asarray(settings["noise"], float))
    return Instance(problem, optimum_of(problem))


_adjust_compiled = jax.jit(_adjust)


class Listed:
    """Problems of one shape, each shared by all the seeds."""

    per_seed = False

    def __init__(self, problems: Sequence[Problem], has_dimension: bool) -> None:
        if not problems:
            raise ValueError("cmdp is an empty list; give at least one problem")
        self.labels = getattr(problems[0], "labels", None)
        if any(getattr(problem, "labels", None) != self.labels for problem in problems):
            raise ValueError("the problems of the list have different labels, so sweep them separately")
        problems = [*map(checked_problem, problems)]
        for problem in problems:
            check_values(problem)
        kernels = [_outline(getattr(problem, "kernel", None)) for problem in problems]
        keeps_sparse = all(kernel == kernels[0] for kernel in kernels)
        problems = [_in_common_form(problem, keeps_sparse) for problem in problems]
        first = _outline(problems[0])
        for index, problem in enumerate(problems):
            if (outline := _outline(problem)) != first:
                part = next(name for name in (*first, *outline) if first.get(name) != outline.get(name))
                raise ValueError(
                    f"cmdp[{index}] differs from cmdp[0] in {part}: {outline.get(part)} against {first.get(part)}; "
                    "the problems of a list need one shape and one kind of constraint, so sweep these separately"
                )
        self.samples, self.count, self.has_dimension = problems, len(problems), has_dimension
        self.settings = _own_settings(problems[0])
        self._instance = functools.lru_cache(maxsize=64)(lambda i, items: _adjust_compiled(problems[i], dict(items)))

    @property
    def named(self) -> dict[str, Any]:
        """The problems, under the name by which a message should call them."""
        return {"cmdp": list(self.samples) if self.has_dimension else self.samples[0]}

    def with_problems(self, named: dict[str, Any]) -> "Listed":
        saved = Listed(named["cmdp"] if self.has_dimension else [named["cmdp"]], self.has_dimension)
        saved.labels = self.labels
        return saved

    def shared(self, index: int, settings: Settings) -> Instance:
        return self._instance(index, tuple(settings.items()))

    def stacked(self, indices: Sequence[int], settings: Sequence[Settings], seeds: np.ndarray) -> Instance:
        return stack([self.shared(*choice) for choice in zip(indices, settings, strict=True)])


class Drawn:
    """A fresh problem for each seed. The function's `float` keyword arguments may be in the grid."""

    per_seed, count, has_dimension = True, 1, False

    def __init__(self, draw: Callable[..., Problem]) -> None:
        # One call on the host runs the input checks that tracing skips.
        sample = draw(instance_key(0))
        self.labels, sample = getattr(sample, "labels", None), _in_common_form(checked_problem(sample))
        self.samples, self.draw = [sample], draw
        parameters = inspect.signature(draw).parameters
        self._keywords = tuple(name for name, parameter in parameters.items() if isinstance(parameter.default, float))
        self.settings = list(dict.fromkeys([*_own_settings(sample), *self._keywords]))
        self._versions = functools.cache(functools.partial(_version, draw))

    def version(self, varied: Iterable[str]) -> str:
        """Fingerprint the function as it is now, for any values of these settings. Empty if it cannot be traced."""
        return self._versions(*(name for name in varied if name in self._keywords))

    def stacked(self, indices: Sequence[int], settings: Sequence[Settings], seeds: np.ndarray) -> Instance:
        # The function may read a variable that has changed since JAX last compiled it.
        if len(seeds) > 1 and (version := self.version(settings[0])):
            return _draw_compiled(self.draw, self._keywords, version, seeds, stack(settings))
        drawn = (_draw(self.draw, self._keywords, *pair) for pair in zip(seeds, settings, strict=True))
        return stack([_adjust_compiled(*pair) for pair in drawn])


def _version(draw: Callable[..., Problem], *keywords: str) -> str:
    try:
        return program_digest(lambda key, own: draw(key, **own), instance_key(0), dict.fromkeys(keywords, 1.0))
    except jax.errors.JAXTypeError:  # it is written in NumPy, or needs a grid's values on the host
        return ""


def _draw(draw: Any, keywords: tuple[str, ...], seed: Any, settings: Settings) -> tuple[Problem, Settings]:
    """Return a seed's problem, and the settings that the function does not take."""
    problem = draw(instance_key(seed), **{name: value for name, value in settings.items() if name in keywords})
    problem = _in_common_form(checked_problem(problem))
    return problem, {name: value for name, value in settings.items() if name not in keywords}


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _draw_compiled(draw: Any, keywords: tuple[str, ...], version: str, seeds: Any, settings: Settings) -> Instance:
    def one(choice: tuple[Any, Settings]) -> Instance:
        return _adjust(*_draw(draw, keywords, *choice))

    # On a CPU, a loop over the seeds compiles faster than `vmap`, and gives a seed the same bits in any tile.
    return jax.lax.map(one, (seeds, settings), batch_size=None if jax.default_backend() == "cpu" else len(seeds))


def _in_common_form(problem: Problem, keeps_sparse: bool = False) -> Problem:
    """Return a form in which problems of one size can be stacked. Sparse ones can only if their entries are alike."""
    if not isinstance(problem, CMDP):
        return problem
    return (problem if keeps_sparse else problem.dense()).expanded()


def _outline(problem: Any) -> dict[str, Any]:
    leaves, structure = jax.tree.flatten_with_path(problem)
    return {jax.tree_util.keystr(path)[1:]: np.shape(leaf) for path, leaf in leaves} | {"structure": structure}


Source = Listed | Drawn


def source_of(cmdp: Any) -> Source:
    if isinstance(cmdp, list | tuple):
        return Listed(cmdp, has_dimension=True)
    return Drawn(cmdp) if callable(cmdp) else Listed([cmdp], has_dimension=False)
