"""Independent float64 transcriptions of the equations, and small problems to try them on."""

import numpy as np
from scipy.optimize import linprog
from scipy.special import log_softmax

import lcmdp_jax as lc


def table(seed=0, states=4, actions=3, horizon=3, fraction=0.7, constraints=None):
    """Return the arguments of `tabular_cmdp`, with a threshold that the uniform policy meets."""
    rng = np.random.default_rng(seed)
    shape = (horizon, states, actions)
    arrays = {
        "transitions": rng.dirichlet(np.full(states, 0.5), shape),
        "reward": rng.random(shape),
        "utility": rng.random(shape if constraints is None else (constraints, *shape)),
    }
    if constraints is None:
        return arrays | {"threshold": fraction * most(arrays["transitions"], arrays["utility"])}
    uniform = np.full(shape, 1 / actions)
    return arrays | {"threshold": np.array([value(arrays["transitions"], u, uniform) for u in arrays["utility"]])}


def linear(seed=0, states=6, actions=3, dim=3, horizon=3):
    rng = np.random.default_rng(seed)
    features, mu = (
        rng.dirichlet(np.full(dim, 0.4), (states, actions)),
        rng.dirichlet(np.full(states, 0.4), (horizon, dim)),
    )
    reward, utility = np.einsum("sad,jhd->jhsa", features, rng.random((2, horizon, dim)))
    threshold = 0.8 * most(np.einsum("sad,hdt->hsat", features, mu), utility)
    return {"features": features, "mu": mu, "reward": reward, "utility": utility, "threshold": threshold}


def most(transitions, payoff, start=0):
    values = np.zeros(payoff.shape[1])
    for kernel, table in zip(transitions[::-1], payoff[::-1], strict=True):
        values = (table + kernel @ values).max(-1)
    return values[start]


def value(transitions, payoff, policy, start=0):
    values = np.zeros(payoff.shape[1])
    for kernel, table, rule in zip(transitions[::-1], payoff[::-1], np.asarray(policy, float)[::-1], strict=True):
        values = (rule * (table + kernel @ values)).sum(-1)
    return values[start] if np.ndim(start) == 0 else values @ start


def optimum(transitions, reward, utility, threshold, initial_state=0):
    """Solve the occupancy LP with HiGHS."""
    horizon, states, _ = reward.shape
    flow = np.zeros((horizon, states, *reward.shape))
    for step, state in np.ndindex(horizon, states):
        flow[step, state, step, state] = 1
        if step:
            flow[step, state, step - 1] = -transitions[step - 1, :, :, state]
    supply = np.zeros((horizon, states))
    supply[0] = np.eye(states)[initial_state] if np.ndim(initial_state) == 0 else initial_state
    bounds = np.atleast_1d(threshold)
    limits = -utility.reshape(len(bounds), -1)
    return -linprog(-reward.ravel(), limits, -bounds, flow.reshape(supply.size, -1), supply.ravel()).fun


def extended_optimum(centre, radius, reward, utility, threshold, policy=None):
    """Solve DOPE's LP over z(h, s, a, s') with HiGHS, or over the kernels alone for one policy. None if infeasible."""
    horizon, states = centre.shape[:2]
    size = centre.size
    flow = np.zeros((horizon, states, *centre.shape))
    for step, state in np.ndindex(horizon, states):
        flow[step, state, step, state] = 1
        if step:
            flow[step, state, step - 1, :, :, state] = -1
    row_sums = np.kron(np.eye(size // states), np.ones((states, states)))
    upper = np.eye(size) - (centre + radius).reshape(-1, 1) * row_sums
    lower = (centre - radius).reshape(-1, 1) * row_sums - np.eye(size)
    limits = np.vstack([upper, lower, -np.repeat(utility.ravel(), states)])
    supply = np.eye(horizon * states)[0]
    bounds = np.append(np.zeros(2 * size), -threshold)
    if policy is not None:
        state_sums = np.kron(np.eye(horizon * states), np.ones((centre.shape[2], size // horizon // states)))
        following = row_sums[::states] - np.reshape(policy, (-1, 1)) * state_sums
        limits, bounds = np.vstack([limits, following]), np.append(bounds, np.full(len(following), 1e-6))
    result = linprog(-np.repeat(reward.ravel(), states), limits, bounds, flow.reshape(len(supply), -1), supply)
    return -result.fun if result.success else None


def regression(features, episodes, step):
    """Return beta and the estimated kernel of one step, from `(states, actions)` pairs."""
    states = len(features)
    seen = np.array([features[s[step], a[step]] for s, a in episodes]).reshape(-1, features.shape[-1])
    arrived = np.eye(states)[[s[step + 1] for s, _ in episodes]]
    inverse = np.linalg.inv(np.eye(features.shape[-1]) + seen.T @ seen)
    return np.sqrt(np.einsum("sad,de,sae->sa", features, inverse, features)), features @ inverse @ seen.T @ arrived


def opse(cmdp, episodes, multiplier, c_r, c_u, c_dagger, b_dagger, kappa, clip_slack):
    """Algorithm 2 of the paper, for one multiplier: the policy, and its pessimistic utility."""
    features, reward, utility = (np.asarray(x, float) for x in (cmdp.features, cmdp.reward, cmdp.utility))
    v_r = v_d = v_u = np.zeros(cmdp.states)
    policy = np.zeros(reward.shape)
    for step in reversed(range(cmdp.horizon)):
        beta, kernel = regression(features, episodes, step)
        left = cmdp.horizon - 1 - step + clip_slack
        q_r = reward[step] + np.clip(kernel @ v_r + c_r * beta, 0, left * (1 + kappa * np.log(cmdp.actions)))
        q_d = b_dagger * beta + np.clip(kernel @ v_d + c_dagger * beta, 0, left * b_dagger)
        q_u = utility[step] + np.clip(kernel @ v_u - c_u * beta, 0, left)
        log_pi = log_softmax((q_d + q_r + multiplier * q_u) / kappa, -1)
        policy[step] = np.exp(log_pi)
        v_r, v_d, v_u = ((policy[step] * q).sum(-1) for q in (q_r - kappa * log_pi, q_d, q_u))
    return policy, v_u[int(cmdp.initial_state)]


def ghosh(cmdp, episodes, multiplier, c, kappa):
    features, reward, utility = (np.asarray(x, float) for x in (cmdp.features, cmdp.reward, cmdp.utility))
    v_r = v_u = np.zeros(cmdp.states)
    policy = np.zeros(reward.shape)
    for step in reversed(range(cmdp.horizon)):
        beta, kernel = regression(features, episodes, step)
        left = cmdp.horizon - 1 - step
        q_r, q_u = (j[step] + np.clip(kernel @ v + c * beta, 0, left) for j, v in ((reward, v_r), (utility, v_u)))
        policy[step] = np.exp(log_softmax((q_r + multiplier * q_u) / kappa, -1))
        v_r, v_u = (policy[step] * q_r).sum(-1), (policy[step] * q_u).sum(-1)
    return policy, v_u[int(cmdp.initial_state)]


def dope_plus(arrays, slack, episodes, planned, delta, scales, learn_payoffs):
    """The extended problem of Yu et al.: the box's centre and radius, the reward and the utility.

    `scales` multiply the radius, U's three terms, the reward's bonus and the payoffs' radius.
    """
    horizon, states, actions = arrays["reward"].shape
    arrivals, sums = np.zeros((horizon, states, actions, states)), np.zeros((2, horizon, states, actions))
    for visited, taken, *payoffs in episodes:
        np.add.at(arrivals, (range(horizon), visited[:-1], taken, visited[1:]), 1)
        sums[:, range(horizon), visited[:-1], taken] += payoffs
    visits, log = arrivals.sum(-1), np.log(horizon * states * actions * planned / delta)
    n, centre = np.maximum(visits - 1, 1), arrivals / np.maximum(visits, 1)[..., None]
    radius = scales["box_scale"] * (2 * np.sqrt(centre * log / n[..., None]) + 14 * log / (3 * n[..., None]))
    radius[visits == 0] = 1
    epsilon = 2 * np.sqrt(states * log / n) + 14 * states * log / (3 * n)
    eta = (19 * horizon * states + 2 * horizon**1.5 * states + 1e4 * horizon**2 * states**2) * log**2
    shrinking = scales["deviation_scale"] * 8 * np.sqrt(horizon) * epsilon
    shrinking += scales["count_scale"] * (2 * np.sqrt(horizon * planned / actions) * log + eta) / n
    penalty = np.minimum(shrinking, np.arange(horizon)[::-1, None, None])  # our cap: the utility still to come
    penalty += scales["constant_scale"] * 4 * states * np.sqrt(horizon * actions / planned)
    reward, utility = sums / np.maximum(visits, 1) if learn_payoffs else (arrays["reward"], arrays["utility"])
    doubt = learn_payoffs * scales["payoff_scale"] * np.sqrt(log / np.maximum(visits, 1))
    bonus = scales["reward_scale"] * horizon / slack * (penalty + 3 * doubt)
    return centre, radius, np.minimum(1 + np.sqrt(log), reward + bonus), utility - penalty - doubt


def ridge_fit(samples, targets, rows, ridge):
    """Return a ridge regression's estimates at some rows, and their norms under the inverse Gram matrix."""
    inverse = np.linalg.inv(ridge * np.eye(rows.shape[-1]) + samples.T @ samples)
    return rows @ inverse @ samples.T @ targets, np.sqrt(np.einsum("...d,de,...e->...", rows, inverse, rows))


def ncs_lsvi(cmdp, episodes, planned, delta, beta1, exploration):
    """The action values of Roknilamouki et al., `[H, S, A]`. They are -inf where an action is not allowed."""
    features, limit, horizon = np.asarray(cmdp.features, float), float(cmdp.step_limit), cmdp.horizon
    states, actions, rewards, utilities = map(np.array, zip(*episodes, strict=True))
    dim, ridge = features.shape[-1], float(cmdp.ridge)
    beta2 = float(cmdp.noise) * np.sqrt(dim * np.log((2 + 2 * planned * horizon) / delta)) + np.sqrt(dim)
    values, q = np.zeros(cmdp.states), np.zeros(cmdp.reward.shape)
    for step in reversed(range(horizon)):
        offsets = features - features[range(cmdp.states), np.argmax(cmdp.safe_policy[step], -1)][:, None]
        seen = states[:, step], actions[:, step]
        cost, width = ridge_fit(offsets[seen], 1 - utilities[:, step], offsets, ridge)
        mean, bonus = ridge_fit(features[seen], rewards[:, step] + values[states[:, step + 1]], features, ridge)
        q[step] = mean + beta1 * bonus + exploration * 2 / limit * horizon * beta2 * width
        q[step][cost + beta2 * width > limit] = -np.inf
        values = np.minimum(horizon, q[step].max(-1))
    return q


def oplb_sp(cmdp, episodes, planned, delta, norm_bound):
    """Algorithm 1 of the paper: its policy `[A]`, or None while it must play the safe one."""
    features, slack = np.asarray(cmdp.features[cmdp.initial_state], float), float(cmdp.slack)
    _, actions, rewards, utilities = map(np.concatenate, zip(*episodes, strict=True))
    (reward, beta), (utility, _) = (ridge_fit(features[actions], y, features, 1) for y in (rewards, utilities))
    c_u = norm_bound + float(cmdp.noise) * np.sqrt(features.shape[-1] * np.log(4 * planned / delta))
    if c_u * np.asarray(cmdp.safe_policy[0, cmdp.initial_state]) @ beta > slack / 2:
        return None
    optimistic = reward + c_u * (1 + 2 * norm_bound / slack) * beta
    return linprog(-optimistic, [c_u * beta - utility], [-float(cmdp.threshold)], [np.ones(len(beta))], [1]).x


def observed_episodes(cmdp, count, seed=0):
    """`random_episodes`, each with its noisy rewards and utilities. A cost is seen as 1 - cost."""
    rng = np.random.default_rng(seed)
    payoffs = np.array([cmdp.reward, cmdp.utility if cmdp.cost is None else 1 - cmdp.cost], float)
    return [
        (states, actions, *rng.normal(payoffs[:, range(cmdp.horizon), states[:-1], actions], float(cmdp.noise)))
        for states, actions in random_episodes(cmdp, count, seed)
    ]


def random_episodes(cmdp, count, seed=0):
    """Play uniform actions with NumPy."""
    rng, kernel, episodes = np.random.default_rng(seed), np.asarray(cmdp.transitions, float), []
    for _ in range(count):
        states, actions = [int(cmdp.initial_state)], rng.integers(cmdp.actions, size=cmdp.horizon)
        for step, action in enumerate(actions):
            row = kernel[step, states[-1], action]
            states.append(rng.choice(cmdp.states, p=row / row.sum()))
        episodes.append((np.array(states), actions))
    return episodes


def taught(algorithm, task, episodes):
    state = algorithm.init(task)
    for episode in episodes:
        state = algorithm.update(task, state, lc.Trajectory(*episode))
    return state


def sweep(*arguments, **options):
    return lc.sweep(*arguments, progress=False, **options)


def model(seed, scale=1.0, limits=1, options=(), states=5, actions=3, horizon=6):
    """Return the arguments of `tabular_cmdp` for a model in its own units, with the options named.

    Its budgets are a little over what a random policy spends, so that they can be met and usually bind.
    """
    rng = np.random.default_rng(seed)
    pair = (horizon, states, actions) if "steps" in options else (states, actions)
    moves = (
        rng.random((*pair, states)) * (rng.random((*pair, states)) < 0.4)
        + np.eye(states)[rng.integers(states, size=pair)]
    )
    axes, price = (limits,) * (limits > 1), 10.0 ** rng.integers(-4, 5)
    own = {"transitions": moves / moves.sum(-1, keepdims=True), "reward": scale * rng.normal(size=pair)}
    optional = {
        "available": (rng.random(pair) < 0.6) | np.eye(actions, dtype=bool)[rng.integers(actions, size=pair[:-1])],
        "discount": rng.uniform(0.5, 1),
        "terminal_reward": 3 * scale * rng.normal(size=states),
        "terminal_cost": price * rng.random((*axes, states)),
        "transition_reward": scale * rng.normal(size=moves.shape),
        "transition_cost": price * rng.random((*axes, *moves.shape)),
        "initial_state": rng.dirichlet(np.ones(states)),
    }
    own |= {name: x for name, x in optional.items() if name in options and (limits or "cost" not in name)}
    own["horizon"] = horizon
    if limits:
        own["cost"] = price * (rng.random((*axes, *pair)) - 0.6 * ("refunds" in options))
        chances = rng.random((horizon, states, actions)) ** 4 * own.get("available", 1)
        own["budget"] = (totals(own, chances / chances.sum(-1, keepdims=True))[1:] + 0.05 * price).reshape(axes)
    return own


def written_out(own):
    """Return a model's transitions `[H, S, A, S]`, start, and payoffs `[1 + M, H, S, A]` with all options folded in."""
    horizon, (states, actions) = own["horizon"], own["reward"].shape[-2:]
    moves, shape = np.broadcast_to(own["transitions"], (horizon, states, actions, states)), (horizon, states, actions)
    discount, payoffs = own.get("discount", 1.0), []
    count = len(own["cost"].reshape(-1, *own["reward"].shape)) if "cost" in own else 0
    for name, index in [("reward", 0), *(("cost", m) for m in range(count))]:
        table = np.broadcast_to(own[name].reshape(-1, *own["reward"].shape)[index], shape).copy()
        if f"transition_{name}" in own:
            table += (moves * own[f"transition_{name}"].reshape(-1, *own["transitions"].shape)[index]).sum(-1)
        if f"terminal_{name}" in own:
            table[-1] += discount * moves[-1] @ own[f"terminal_{name}"].reshape(-1, states)[index]
        payoffs.append(table * discount ** np.arange(horizon)[:, None, None])
    return moves, own.get("initial_state", np.eye(states)[0]), np.array(payoffs)


def totals(own, policy):
    """Return a policy's reward and costs in a `model`."""
    moves, start, payoffs = written_out(own)
    return np.array([value(moves, payoff, policy, start) for payoff in payoffs])


def best_reward(own):
    """Solve a `model` with HiGHS, in units of its greatest payoffs. An unavailable action is a cost that must be 0."""
    moves, start, payoffs = written_out(own)
    sizes = abs(payoffs).max((1, 2, 3)).clip(1e-30)
    reward, *costs = payoffs / sizes[:, None, None, None]
    barred = np.broadcast_to(1.0 - own.get("available", 1), reward.shape)
    limits = np.append(np.ravel(own.get("budget", [])) / sizes[1:], 0)
    return sizes[0] * optimum(moves, reward, -np.array([*costs, barred]), -limits, start)
