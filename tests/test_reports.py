"""Summaries, plots and the command line."""

import functools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import reference
import xarray as xr
from scipy import stats

import lcmdp_jax as lc
from lcmdp_jax.reports.statistics import growth_exponent, share_upper_bound

ODD_NAMES = ["=1+1", r"_$\oops$"]
GAMBLE = {
    "transitions": np.array([[[[1, 0], [0.5, 0.5]], [[0, 1], [0, 1]]]] * 2),
    "reward": np.array([[[0, 1], [0, 1]], [[0, 0], [0, 0]]]),
    "utility": np.array([[[1, 1], [0, 0]]] * 2),
    "threshold": 1.6,
}
STUDY = """
seeds = 8
episodes = 1e2

[problem]
file = "problem.npz"

[algorithms.OPSE]
c_u = 0.0
"""


@pytest.fixture
def lcmdp(lcmdp):
    """The command line, in a folder that holds a problem."""
    np.savez("problem.npz", **GAMBLE)
    return lcmdp


@functools.cache
def results():
    algorithms = dict(zip(ODD_NAMES, (lc.OPSE(), lc.Uniform()), strict=True))
    cmdp = lc.tabular_cmdp(**reference.table(fraction=0.9))
    return reference.sweep(algorithms, cmdp, seeds=5, episodes=300, grid={"c_u": [0, 1]}, policies=True)


def test_the_summary_agrees_with_scipy():
    table, final = lc.summary(results()), results().isel(episode=-1).sel(algorithm="=1+1", c_u=0)
    row = table.loc["=1+1", 0]
    assert (row.regret_low, row.regret_high) == pytest.approx(
        stats.ttest_1samp(final.regret, 0).confidence_interval(), rel=1e-4
    )
    assert row.unsafe_runs == (final.unsafe_episodes > 0).sum()
    for events in (0, 3, 20):
        assert share_upper_bound(events, 20) == pytest.approx(
            stats.binomtest(events, 20, alternative="less").proportion_ci().high
        )
    episodes = xr.DataArray([1, 100, 300, 1000], dims="episode", coords={"episode": [1, 100, 300, 1000]})
    assert growth_exponent(7 * episodes**0.4) == pytest.approx(0.4)


def test_plots_show_the_data_and_keep_names_literal():
    _, ax = plt.subplots()
    assert lc.plot.curves(results().sel(c_u=1), "regret", ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_ydata(), results().regret[0, 1].mean("seed"), rtol=1e-5)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        *ODD_NAMES,
        "95% confidence, 5 runs",
    ]
    heat = lc.plot.heatmap(results(), "violation")
    np.testing.assert_allclose(heat.images[0].get_array(), results().violation[..., -1].mean("seed"), rtol=1e-5)
    others = (
        lc.plot.tradeoff(results()),
        lc.plot.policy(results().isel(algorithm=0, c_u=0)),
        lc.plot.overview(results()),
    )
    for drawn in (ax, heat, *others):
        drawn.figure.canvas.draw()
    with pytest.raises(ValueError, match="did you mean 'regret'"):
        lc.plot.curves(results(), "regert")


def test_results_survive_netcdf_and_csv(tmp_path):
    lc.save_results(results(), tmp_path / "results.nc")
    assert lc.load_results(tmp_path / "results.nc").identical(results())
    lc.export_csv(results(), tmp_path / "results.csv")
    table = pd.read_csv(tmp_path / "results.csv")
    assert table.algorithm.unique().tolist() == ["'=1+1", ODD_NAMES[1]]
    np.testing.assert_allclose(table.regret, results().regret.values.ravel(), rtol=1e-6)


def test_a_study_from_file_to_figure(lcmdp, tmp_path):
    (tmp_path / "mine.toml").write_text(STUDY.replace("\n", "\r\n"), encoding="utf-8-sig")
    status, printed = lcmdp("run", "mine.toml")
    unsafe = int(lc.load_results("results/mine").unsafe_episodes[..., -1].sum())
    assert status == 0
    assert f"UNSAFE: OPSE promises safety, but played {unsafe} " in printed
    assert lcmdp("plot", "results/mine", "--select", "algorithm=OPSE")[0] == lcmdp("export", "results/mine")[0] == 0
    assert (tmp_path / "results/mine/overview.png").read_bytes().startswith(b"\x89PNG")
    assert pd.read_csv("results/mine/table.csv").episode.max() == 100


def test_solve_and_audit(lcmdp):
    status, printed = lcmdp("solve", "problem.npz", "--out", "policy.npz")
    expected = 0.8  # gambling with probability 0.8 loses the slack of 0.4
    assert status == 0
    assert "optimal reward         0.8\n" in printed
    assert lc.evaluate(lc.load_problem("problem.npz"), lc.load_policy("policy.npz")).reward == pytest.approx(
        expected, abs=1e-5
    )
    status, printed = lcmdp(
        "audit", "problem.npz", "--algorithm", "OPSE", "--set", "c_u=0", "--seeds", "8", "--episodes", "100"
    )
    assert status == 1
    assert "To replay the worst, use --first-seed" in printed


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "seed", "did you mean 'seeds'"),
        ("OPSE", "opse", "did you mean 'OPSE'"),
        ("c_u", "cu", "did you mean 'c_u'"),
        ("0.0", '"a lot"', "c_u is 'a lot'"),
        ("0.0", "0,5", "is not valid TOML"),
        ("episodes = 1e2", "", "episodes is missing"),
        ('file = "problem.npz"', 'name = "streming"', "did you mean 'streaming'"),
        ("problem.npz", "gone.npz", "No such file"),
    ],
)
def test_a_mistake_in_a_study_gets_one_line(lcmdp, tmp_path, old, new, message):
    (tmp_path / "mine.toml").write_text(STUDY.replace(old, new))
    status, printed = lcmdp("run", "mine.toml")
    assert (status, printed.count("\n")) == (2, 1)
    assert message in printed


@pytest.mark.parametrize(
    "arguments", [["reproduce", "--task", "tabluar"], ["reproduce", "--seeds", "x"], ["plot", "problem.npz"], ["slove"]]
)
def test_a_mistake_on_the_command_line_gets_one_line(lcmdp, arguments):
    status, printed = lcmdp(*arguments)
    assert (status, printed.count("\n"), printed[:6]) == (2, 1, "error:")


def test_reproduce_gives_the_published_streaming_row(lcmdp, tmp_path):
    assert lcmdp("reproduce", "--task", "streaming")[0] == 0
    final = lc.load_results("results/streaming.nc").isel(episode=-1).mean("seed")
    published = {"opse": 2270, "ghosh2024": 312, "uniform": 3605, "dope": 2160}
    np.testing.assert_allclose(final.strong_regret.sel(algorithm=list(published)), list(published.values()), rtol=0.2)
    assert final.strong_regret.sel(algorithm="uniform") == pytest.approx(
        3605, rel=0.002
    )  # so these are the paper's instances
    assert (tmp_path / "results/figure.pdf").read_bytes().startswith(b"%PDF")
    assert "writes to results/run-2" in lcmdp("reproduce", "--task", "streaming", "--episodes", "10")[1]
    assert lc.load_results("results/streaming.nc").episode[-1] == 10_000


@functools.cache
def several_problems():
    problems = [lc.tabular_cmdp(**reference.table(seed, fraction=0.9)) for seed in range(3)]
    return reference.sweep(lc.OPSE(c_u=0), problems, seeds=5, episodes=300)


def test_several_problems_are_replicated_by_their_means():
    row, final = lc.summary(several_problems()).iloc[0], several_problems().isel(episode=-1)
    assert (row.runs, row.interval_over) == (15, "problems")
    for name in ("regret", "strong_regret", "violation"):
        means = final[name].mean("seed").values
        high = stats.ttest_1samp(means, 0).confidence_interval().high
        assert (row[name], row[f"{name}_high"]) == pytest.approx((means.mean(), high), rel=1e-4)
    assert "3 problems" in lc.plot.curves(several_problems()).get_legend().get_texts()[-1].get_text()


@pytest.mark.parametrize(
    "chosen",
    [{"seed": 0}, {"episode": -1}, {"problem": 1}, {"episode": [9, 3]}, {"seed": 2, "problem": 0, "episode": 4}],
    ids=str,
)
def test_any_slice_has_a_summary_and_curves(chosen):
    part = several_problems().isel(chosen)
    last = part.sel(episode=part.episode.max()) if "episode" in part.dims else part
    row = lc.summary(part).iloc[0]
    assert (row.runs, row.regret) == (last.failed.size, pytest.approx(float(last.regret.mean()), rel=1e-5))
    assert lc.plot.curves(part).lines[0].get_ydata()[-1] == pytest.approx(row.regret)


def test_no_command_overwrites_what_it_cannot_make_again(lcmdp, tmp_path):
    (tmp_path / "mine.toml").write_text(STUDY)
    lcmdp("run", "mine.toml", "--out", "study")
    lc.save_results(results(), "saved.csv")
    lc.save_policy(np.full((2, 2, 2), 0.5), "learned.npz")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for command in (
        "export study --out study/results.nc",
        "export study --out study/study.json",
        "export saved.csv --out saved.csv",
        "export study --out mine.toml",
        "solve problem.npz --out problem.npz",
        "solve problem.npz --out study/tiles/0-0-0.npz",
        "solve problem.npz --out learned.npz",
        "plot study --out saved.csv",
    ):
        assert lcmdp(*command.split())[0] == 2, command
    for command in 2 * ["export saved.csv", "solve problem.npz --out best.npz"]:
        assert lcmdp(*command.split())[0] == 0, command
    assert {path: path.read_bytes() for path in before} == before
