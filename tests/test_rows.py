"""Models given as rows, from a DataFrame, a spreadsheet's file and the command line."""

import io

import numpy as np
import pandas as pd
import pytest
import reference

import lcmdp_jax as lc

# Selling the new machine's output fast earns 1,700 on average, for an expected repair bill of 300.
MODEL = """state,action,next_state,probability,reward,cost
new,gently,new,1,1000.5,0
new,hard,new,0.5,2000,0
new,hard,=worn,0.25,1600,400
new,hard,=worn,0.25,1200,800
=worn,mend,new,1,-250,0
"""
SETTINGS = {"horizon": 1, "budget": 150}
BEST = (1000.5 + 1700) / 2


def frame(text=MODEL):
    return pd.read_csv(io.StringIO(text))


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **settings):
        (tmp_path / "model.csv").write_bytes(text.encode(encoding))
        return lc.from_table(tmp_path / "model.csv", **SETTINGS | settings)

    return read


def test_a_model_worked_out_by_hand(tmp_path):
    lc.save_problem(lc.from_table(frame(), **SETTINGS), tmp_path / "model.npz")
    cmdp = lc.load_problem(tmp_path / "model.npz")
    best = lc.solve(cmdp)
    assert (best.reward, best.cost, best.multiplier) == pytest.approx((BEST, 150, 699.5 / 300))
    assert cmdp.transitions[0, 0, 1].tolist() == [0.5, 0.5]
    table = lc.policy_table(cmdp, best.policy)
    assert table.to_numpy().tolist() == [
        [0, "new", "gently", 0.5, 1, BEST, 150],
        [0, "new", "hard", 0.5, 1, BEST, 150],
        [0, "=worn", "mend", 1, 0, -250, 0],
    ]
    lc.export_table(table, tmp_path / "policy.csv")
    assert pd.read_csv(tmp_path / "policy.csv").state.tolist() == ["new", "new", "'=worn"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + MODEL.replace("\n", "\r\n"),
        MODEL.replace(",", ";").replace(".", ",").replace("2000", "2.000"),
        MODEL.replace(",", "\t").replace("1000.5", "$1,000.50").replace("-250", "(250)"),
        MODEL.replace("state,action,next_state,probability", " State , ACTION,Next State,Probability"),
        "Machine model, v2,,,,\n\n" + MODEL.replace("\nnew,hard,new", "\n,,,,,\n\nnew , hard,new") + ",,,,,\n",
        MODEL.replace("0.25", "25%").replace(",0.5", ",1/2").replace("\n", ",a note\n"),
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_reads_as_a_clean_one(read, text):
    found, clean = read(text), lc.from_table(frame(), **SETTINGS)
    assert found.labels == clean.labels
    for name in ("transitions", "reward", "cost", "available"):
        np.testing.assert_array_equal(getattr(found, name), getattr(clean, name))


@pytest.mark.parametrize(
    ("old", "new", "settings", "message"),
    [
        (",0.5,", ",0.4,", {}, "state 'new' and action 'hard', from line 3 on, sum to 0.9"),
        (",0.5,", ",-0.5,", {}, "probability in line 3 is -0.5"),
        ("2000", "lots", {}, "reward in line 3 is 'lots'"),
        ("2000", "", {}, "reward in line 3 is empty"),
        ("1000.5,0", "1000,5,9", {}, "line 2 has 7 cells"),
        ("2000", '"2,5"', {}, "use one decimal mark throughout"),
        ("mend", "", {}, "action in line 6 is empty"),
        ("mend,new", "mend,nwe", {"horizon": 3}, "state 'nwe' can be reached, but has no rows"),
        ("reward", "profit", {}, "no column named 'reward'"),
        (",cost", ",expense", {}, "no column named 'cost'"),
        ("", "", {"budget": None}, "give a budget"),
        ("", "", {"budget": -1}, "no policy meets budget = -1"),
        ("", "", {"horizon": None}, "give a horizon"),
        ("", "", {"initial_state": "New"}, "did you mean 'new'"),
        ("", "", {"safe_policy": {"new": "mend"}}, "gives state 'new' no action that is available"),
        ("mend", "r\xe9parer", {"encoding": "cp1252"}, "save it as CSV UTF-8"),
    ],
)
def test_a_mistake_is_named_by_its_line_or_its_labels(read, old, new, settings, message):
    with pytest.raises(ValueError, match=message):
        read(MODEL.replace(old, new), **settings)


def test_a_mark_that_could_mean_two_things_is_refused(read):
    with pytest.raises(ValueError, match=r"reward in line 2 is '1\.500', whose mark may set off decimals or thousands"):
        read("state;action;next_state;probability;reward;cost\na;b;a;1;1.500;0")


def test_rounded_rows_and_absorbing_states(read):
    rows = "".join(f"1,roll,{end},0.33,{reward},0\n" for end, reward in ((1, 0), (10, 3), (2, 6)))
    cmdp = read(MODEL.partition("\n")[0] + "\n" + rows, absorbing=[2, "10"], terminal_reward={10: 9}, horizon=2)
    assert cmdp.labels.states == (1, 2, 10)
    best = lc.solve(cmdp)
    assert best.reward == pytest.approx((3 + 3) * (1 + 1 / 3))
    assert set(lc.policy_table(cmdp, best.policy).state) == {1}


def test_shuffled_rows_with_steps_and_named_costs_agree_with_highs(tmp_path):
    own = reference.model(0, 50.0, 2, ("steps", "available", "transition_reward", "transition_cost", "discount"))
    place = np.nonzero(own["transitions"] * own["available"][..., None])
    costs = own["cost"][:, *place[:3]] + own["transition_cost"][:, *place]
    rows = pd.DataFrame(
        {"step": 2030 + place[0], "state": place[1], "action": place[2], "next_state": 1.0 * place[3]}
        | {
            "probability": own["transitions"][place],
            "reward": own["reward"][place[:3]] + own["transition_reward"][place],
        }
        | {"cost_fuel": costs[0], "Cost CO2": costs[1]}
    ).sample(frac=1, random_state=0)
    budget = {"CO2": own["budget"][1], "fuel": own["budget"][0]}
    cmdp = lc.from_table(rows, budget=budget, initial_state=0, discount=own["discount"])
    best = lc.solve(cmdp)
    assert best.reward == pytest.approx(reference.best_reward(own), abs=1e-3)
    assert (cmdp.labels.steps[0], cmdp.labels.constraints) == (2030, ("fuel", "co2"))
    data = reference.sweep(lc.AlwaysSafe(), cmdp, seeds=1, episodes=2)
    lc.export_csv(data, tmp_path / "results.csv")
    assert pd.read_csv(tmp_path / "results.csv").constraint.tolist() == ["fuel", "co2"] * 2
    assert lc.summary(data).violation.item() == 0
    curve = lc.budget_curve(cmdp, [1.1 * budget["CO2"]], constraint="co2")
    assert curve.reward[0] == pytest.approx(reference.best_reward(own | {"budget": own["budget"] * [1, 1.1]}), abs=1e-3)


def test_the_command_solves_a_file(lcmdp, tmp_path):
    (tmp_path / "model.csv").write_text(MODEL)
    command = ["solve", "model.csv", "--horizon", "1", "--budget", "150"]
    for _ in range(2):  # it may replace what it wrote
        status, printed = lcmdp(*command, "--out", "policy.csv", "--curve", "curve.csv")
        assert (status, f"optimal reward         {BEST}\n" in printed) == (0, True)
    assert pd.read_csv("policy.csv").action.tolist() == ["gently", "hard", "mend"]
    assert pd.read_csv("curve.csv").reward.iloc[[0, -1]].tolist() == [1000.5, 1700]
    assert lcmdp(*command, "--out", "model.csv")[0] == lcmdp(*command, "--out", "curve.csv")[0] == 2
    assert "optimal reward         1300.25\n" in lcmdp(*command, "--terminal-reward", "=worn=-200")[1]


def test_a_study_of_a_file_has_its_labels(lcmdp, tmp_path):
    (tmp_path / "model.csv").write_text(MODEL)
    problem = '[problem]\nfile = "model.csv"\nhorizon = 1\nbudget = 150'
    (tmp_path / "mine.toml").write_text(f"seeds = 1\nepisodes = 2\npolicies = true\n{problem}\n[algorithms.Uniform]")
    assert lcmdp("run", "mine.toml")[0] == 0
    data = lc.load_results("results/mine").squeeze()
    assert data.final_policy.sel(state="=worn", action="mend") == 1
    assert (data.reward[-1], data.cost[-1]) == pytest.approx((BEST, 150))
