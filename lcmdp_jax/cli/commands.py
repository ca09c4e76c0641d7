"""The commands and their options. Each imports JAX only when it runs, so that `--help` is instant."""

import gc
import importlib
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import platformdirs
import typer

from lcmdp_jax.files.paths import located
from lcmdp_jax.sweeps.seeds import refuse_too_many_seeds

app = typer.Typer(
    help="Safe reinforcement learning in constrained MDPs. For a problem of your own, use BernsteinOPSE.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Episodes = Annotated[int, typer.Option(help="Episodes in each run.")]
Results = Annotated[Path, typer.Argument(help="A netCDF file of results, or a study's folder.")]


def _expanded(path: Path | None) -> Any:
    """A shell leaves the `~` of `--out=~/file`, and of a quoted path."""
    return path and located(path)


def _actions(module: str = "actions") -> Any:
    # JAX and Matplotlib read these as they load. A second command then compiles nothing.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("lcmdp_jax"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # some XLA versions log a false alarm for every cached program
    os.environ["MPLBACKEND"] = "agg"
    gc.set_threshold(200_000)  # tracing makes millions of objects, and frequent collections take a fifth of its time
    return importlib.import_module(f"lcmdp_jax.cli.{module}")


@app.command()
def reproduce(
    task: Annotated[list[str] | None, typer.Option(help="tabular, streaming or linear. Default: all three.")] = None,
    seeds: Annotated[int, typer.Option(help="Instances of each task. The first ten are the paper's.")] = 10,
    episodes: Episodes = 10_000,
    out: Annotated[Path, typer.Option(help="The folder for the figure and the data.")] = Path("results"),
    bernstein: Annotated[bool, typer.Option("--bernstein", help="Add BernsteinOPSE, which we recommend.")] = False,
) -> None:
    """Draw the figure of the OPSE-LCMDP paper."""
    refuse_too_many_seeds(seeds)
    _actions().reproduce(task, seeds, episodes, located(out), bernstein)


@app.command()
def run(
    study: Annotated[Path, typer.Argument(help="A TOML file that describes the study.")],
    out: Annotated[Path | None, typer.Option(help="The study's folder. Default: results/NAME.")] = None,
    seeds: Annotated[int | None, typer.Option(help="Use this many seeds, whatever the file says.")] = None,
    episodes: Annotated[int | None, typer.Option(help="Use this many episodes, whatever the file says.")] = None,
) -> None:
    """Run a study, or resume or extend it."""
    refuse_too_many_seeds(seeds or 0)
    _actions().run(located(study), _expanded(out), seeds, episodes)


@app.command()
def solve(
    problem: Annotated[Path, typer.Argument(help="A CSV file with a row for each transition, or an .npz file.")],
    horizon: Annotated[int | None, typer.Option(help="The number of steps of a CSV model.")] = None,
    budget: Annotated[list[str] | None, typer.Option(help="A number, or NAME=NUMBER for each cost_NAME.")] = None,
    initial_state: Annotated[str | None, typer.Option(help="Its label. Default: the first row's.")] = None,
    absorbing: Annotated[list[str] | None, typer.Option(help="A state that has no rows, and is never left.")] = None,
    discount: Annotated[float | None, typer.Option(help="The weight of each step, relative to the last.")] = None,
    terminal_reward: Annotated[list[str] | None, typer.Option(help="STATE=NUMBER, earned at the end.")] = None,
    terminal_cost: Annotated[list[str] | None, typer.Option(help="STATE=NUMBER, spent at the end.")] = None,
    out: Annotated[Path | None, typer.Option(help="Save the best policy, as .csv or .npz.")] = None,
    curve: Annotated[Path | None, typer.Option(help="Save reward against budget, as .csv or an image.")] = None,
    vary: Annotated[str | None, typer.Option(help="Which of several budgets the curve varies.")] = None,
) -> None:
    """Find the best safe policy of a problem exactly."""
    settings = {
        "horizon": horizon,
        "budget": budget,
        "initial_state": initial_state,
        "absorbing": absorbing,
        "discount": discount,
        "terminal_reward": terminal_reward,
        "terminal_cost": terminal_cost,
    }
    given = {name: value for name, value in settings.items() if value is not None}
    _actions("solving").solve(located(problem), given, _expanded(out), _expanded(curve), vary)


@app.command()
def plot(
    results: Results,
    kind: Annotated[str, typer.Option(help="overview, curves, heatmap, tradeoff or policy.")] = "overview",
    quantity: Annotated[str, typer.Option(help="What curves or a heat map show.")] = "regret",
    select: Annotated[list[str] | None, typer.Option(help="Keep one slice, such as algorithm=OPSE.")] = None,
    out: Annotated[Path | None, typer.Option(help="The image. Default: a PNG beside the results.")] = None,
) -> None:
    """Plot saved results."""
    _actions().plot(located(results), kind, quantity, select or [], _expanded(out))


@app.command()
def export(
    results: Results,
    out: Annotated[Path | None, typer.Option(help="The CSV file. Default: beside the results.")] = None,
) -> None:
    """Write saved results as CSV."""
    _actions().export(located(results), _expanded(out))


@app.command()
def audit(
    problem: Annotated[Path | None, typer.Argument(help="An .npz problem. Default: the hard families.")] = None,
    algorithm: Annotated[str, typer.Option(help="The algorithm to audit.")] = "BernsteinOPSE",
    setting: Annotated[list[str] | None, typer.Option("--set", help="One of its settings, such as delta=0.01.")] = None,
    family: Annotated[list[str] | None, typer.Option(help="Run only this family.")] = None,
    seeds: Annotated[int, typer.Option(help="Runs in each family.")] = 1024,
    first_seed: Annotated[int, typer.Option(help="With --seeds 1, replays the run of this seed.")] = 0,
    episodes: Episodes = 10_000,
) -> None:
    """Measure how often an algorithm is unsafe. The exit status is 1 if any run was unsafe or failed."""
    refuse_too_many_seeds(seeds)
    if not _actions().audit(_expanded(problem), algorithm, setting or [], family, first_seed, seeds, episodes):
        raise typer.Exit(1)


def main() -> None:
    """Run the command line. Bad input ends in one line, not a traceback."""
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
    try:
        sys.exit(app(prog_name="lcmdp", standalone_mode=False))
    except (ValueError, OSError) as error:
        message = str(error)
    except Exception as error:
        if not hasattr(error, "format_message"):  # the parser's errors have no public base class
            raise
        if len(sys.argv) == 1:
            print(error.format_message())
            sys.exit(0)
        message = error.format_message()
    print("error:", *message.split(), file=sys.stderr)
    sys.exit(2)
