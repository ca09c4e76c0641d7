"""The paper's Table 1 as measurements: every algorithm with no arguments, and its time against the number of states."""

import jax
import matplotlib.pyplot as plt
import xarray as xr
from common import save, show, timed_sweep

import lcmdp_jax as lc

SEEDS, EPISODES = 256, 10_000
GENERAL = [lc.BernsteinOPSE(), lc.OPSE(), lc.Ghosh2024(), lc.Ghosh2022()]
TABULAR = [lc.DOPE(), lc.DOPEPlus()]
ENVIRONMENTS = {
    lc.envs.random_tabular: [*GENERAL, *TABULAR, lc.Uniform(), lc.AlwaysSafe()],
    lc.envs.random_linear: [*GENERAL, lc.AlwaysSafe()],
    lc.envs.star: [lc.NCSLSVI(), lc.AlwaysSafe()],
    lc.envs.linear_bandit: [lc.OPLBSP(), lc.AlwaysSafe()],
}

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
rows, tabular = [], []
for draw, algorithms in ENVIRONMENTS.items():
    for algorithm in algorithms:
        data, microseconds = timed_sweep(algorithm, draw, seeds=SEEDS, episodes=EPISODES)
        name, found = type(algorithm).__name__, lc.summary(data).iloc[0]
        rows.append(
            {
                "environment": draw.__name__,
                "algorithm": name,
                "regret": f"{found.regret:,.0f} ± {found.regret_high - found.regret:,.0f}",
                "violation": found.violation,
                "unsafe runs": f"{found.unsafe_share:.0%}",
                "µs per episode": microseconds,
            }
        )
        if draw is lc.envs.random_tabular and not isinstance(algorithm, lc.Uniform | lc.AlwaysSafe):
            tabular.append(data[["regret", "failed"]].expand_dims(algorithm=[name]))
show(f"{SEEDS} fresh instances, {EPISODES:,} episodes", rows)
lc.plot.curves(xr.concat(tabular, "algorithm"), ax=left).set_title("random_tabular")

rows = []
for algorithm, draw, sizes in (
    (lc.OPSE(), lc.envs.random_tabular, (5, 15, 50)),
    (lc.DOPE(), lc.envs.random_tabular, (5, 15, 50)),
    (lc.OPSE(), lc.envs.random_linear, (10, 100, 1000)),
    (lc.BernsteinOPSE(), lc.envs.random_linear, (10, 100, 1000)),
):
    problems = [draw(jax.random.key(0), states=states) for states in sizes]
    times = [timed_sweep(algorithm, cmdp, seeds=64, episodes=300)[1] for cmdp in problems]
    label = f"{type(algorithm).__name__}, {draw.__name__}"
    right.loglog(sizes, times, "o-", label=label)
    rows += [{"case": label, "states": states, "µs per episode": t} for states, t in zip(sizes, times, strict=True)]
show("64 seeds, 300 episodes", rows)
right.set(xlabel="States", ylabel="Microseconds per episode", title="Time against the number of states")
right.legend(frameon=False, fontsize=9, loc="upper left")
right.set_ylim(top=1e4)
save(figure, "comparison")
