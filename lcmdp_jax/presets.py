"""Published constants."""

from lcmdp_jax.algorithms.baselines import Uniform
from lcmdp_jax.algorithms.dope import DOPE
from lcmdp_jax.algorithms.ghosh import Ghosh2024
from lcmdp_jax.algorithms.opse import OPSE
from lcmdp_jax.contract.algorithm import Algorithm
from lcmdp_jax.core import checks
from lcmdp_jax.envs import random_linear, random_tabular, streaming

PAPER_TASKS = {"tabular": random_tabular, "streaming": streaming, "linear": random_linear}
_BONUS_AND_KAPPA = {"tabular": (1, 0.1), "streaming": (2, 0.1), "linear": (5, 0.01)}


def paper(name: str) -> dict[str, Algorithm]:
    """Return the algorithms of one row of the paper's figure: "tabular", "streaming" or "linear".

    The constants were tuned by hand for ten instances. They are not safe in general; `OPSE()` is.
    """
    c, kappa = _BONUS_AND_KAPPA[checks.known_name("task", name, _BONUS_AND_KAPPA)]
    algorithms: dict[str, Algorithm] = {
        "opse": OPSE(c_r=c, c_u=c, c_dagger=c, b_dagger=1, kappa=kappa, lambda_max=300, clip_slack=1),
        "ghosh2024": Ghosh2024(c=c, kappa=kappa, lambda_max=300, clip_slack=1),
        "uniform": Uniform(),
    }
    return algorithms if name == "linear" else algorithms | {"dope": DOPE(c_variance=1, c_range=1, c_r=1, c_u=1)}
