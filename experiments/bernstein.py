"""BernsteinOPSE: its regret and cost beside OPSE, the calibration of delta, and the full audit."""

import functools
import sys

import jax
import matplotlib.pyplot as plt
import xarray as xr
from common import save, show, sweep, timed_sweep

import lcmdp_jax as lc


def regret() -> None:
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
    rows = []
    for ax, (name, draw) in zip(axes, lc.presets.PAPER_TASKS.items(), strict=True):
        instances, seeds = [draw(jax.random.key(seed)) for seed in range(10)], 6 if name == "linear" else 64
        algorithms = {"BernsteinOPSE()": lc.BernsteinOPSE(), "OPSE, as published": lc.presets.paper(name)["opse"]}
        (ours, our_time), (theirs, their_time) = (
            timed_sweep(a, instances, seeds=seeds, episodes=10_000) for a in algorithms.values()
        )
        long = lc.summary(sweep(lc.BernsteinOPSE(), instances, seeds=seeds, episodes=100_000)).iloc[0]
        both = xr.concat([data[["regret", "failed"]] for data in (ours, theirs)], "algorithm")
        lc.plot.curves(both.assign_coords(algorithm=list(algorithms)), ax=ax).set_title(name.capitalize())
        rows.append(
            {
                "task": name,
                "regret": float(ours.regret[..., -1].mean()),
                "OPSE's regret": float(theirs.regret[..., -1].mean()),
                "time over OPSE's": our_time / their_time,
                "exponent, 10^4 to 10^5": long.exponent,
                "unsafe runs to 10^5": f"{long.unsafe_runs:.0f} of {long.runs:.0f}",
            }
        )
    show("The paper's instances, 10,000 episodes", rows)
    save(figure, "bernstein")


def calibration() -> None:
    rows = []
    for delta, seeds in ((0.1, 2048), (0.01, 8192), (0.001, 32_768)):
        found = lc.audit(lc.BernsteinOPSE(delta=delta), lc.envs.hard.gamble, seeds=seeds, progress=False).iloc[0]
        rows.append(
            {
                "delta": delta,
                "runs": seeds,
                "unsafe share": found.unsafe_share,
                "95% upper bound": found.unsafe_upper_bound,
            }
        )
    show("The gamble family, 10,000 episodes", rows)


def audit() -> None:
    short = lc.audit(lc.BernsteinOPSE(), seeds=range(10_000, 13_584), progress=False)
    long = lc.audit(lc.BernsteinOPSE(), seeds=range(20_000, 20_128), episodes=100_000, progress=False)
    rows = [
        {
            "family": name,
            "unsafe": short.unsafe_runs[name] + long.unsafe_runs[name],
            "failed": short.failed[name] + long.failed[name],
            "never left the safe policy": short.idle_runs[name] + long.idle_runs[name],
            "worst shortfall": max(short.worst_shortfall[name], long.worst_shortfall[name]),
        }
        for name in short.index
    ]
    show("3,584 runs of 10,000 episodes and 128 of 100,000 in each family", rows)


def others() -> None:
    rows = []
    for algorithm in (lc.OPSE(), lc.DOPE(), lc.DOPEPlus()):
        families = {
            name: family
            for name, family in lc.envs.hard.FAMILIES.items()
            if isinstance(algorithm, lc.OPSE) or family(jax.random.key(0)).task.features is None
        }
        found = lc.audit(algorithm, families, seeds=256, progress=False)
        counts = found[["runs", "unsafe_runs", "failed", "idle_runs"]].sum()
        titled = counts.rename({"unsafe_runs": "unsafe", "idle_runs": "never left the safe policy"})
        rows.append({"algorithm": type(algorithm).__name__, "families": len(families), **titled})
    show("256 runs of 10,000 episodes in each family that the learner can run", rows)


def prior() -> None:
    rows = []
    for learner, dim, episodes in ((lc.OPSE, 48, 10_000), (lc.OPSE, 128, 10_000), (lc.BernsteinOPSE, 512, 1000)):
        family = functools.partial(lc.envs.hard.many_features, dim=dim)
        without, default = (
            lc.audit(
                learner(c_prior=c_prior, pool_steps=False), family, seeds=64, episodes=episodes, progress=False
            ).iloc[0]
            for c_prior in (0, None)
        )
        rows.append(
            {
                "learner": learner.__name__,
                "d": dim,
                "episodes": episodes,
                "unsafe with c_prior=0": without.unsafe_runs,
                "unsafe by default": default.unsafe_runs,
                "never left the safe policy": default.idle_runs,
            }
        )
    show("64 runs on many_features", rows)


def pooling() -> None:
    rows, learners = [], {"apart": lc.BernsteinOPSE(pool_steps=False), "pooled": lc.BernsteinOPSE()}
    for build in (lc.envs.media, lc.envs.inventory, lc.envs.ring, lc.envs.job_scheduling):
        final = sweep(learners | {"safe": lc.AlwaysSafe()}, build(), seeds=32, episodes=10_000).isel(episode=-1)
        regret = final.regret.mean("seed").to_series()
        rows.append(
            {
                "environment": build.__name__,
                **(regret[list(learners)] / regret["safe"]),
                "unsafe episodes": int(final.unsafe_episodes.sum()),
            }
        )
    show("Regret over AlwaysSafe's", rows)


for part in (pooling, regret, calibration, audit, others, prior):
    if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
        part()
