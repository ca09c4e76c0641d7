import jax
import numpy as np
import pytest
import reference

import lcmdp_jax as lc
from lcmdp_jax.files.arrays import DamagedFileError, read_arrays, write_arrays


@pytest.mark.parametrize(
    "build",
    [
        lambda: lc.linear_cmdp(**reference.linear(), initial_state=np.arange(6) / 15, noise=0.2),
        lambda: lc.tabular_cmdp(**reference.table(constraints=2)),
        lambda: lc.envs.star(jax.random.key(0)),
        lc.envs.factored,
    ],
)
def test_a_problem_survives_saving(build, tmp_path):
    cmdp = build()
    lc.save_problem(cmdp, tmp_path / "problem.npz")
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), lc.load_problem(tmp_path / "problem.npz"), cmdp
    )


def test_a_plain_savez_loads_and_its_mistakes_are_named(tmp_path):
    path, arrays = tmp_path / "plain.npz", reference.table()
    np.savez(path, **arrays, initial_state=[1.0])
    assert lc.solve(lc.load_problem(path)).reward == pytest.approx(
        reference.optimum(**arrays, initial_state=1), abs=1e-5
    )
    for write, message in (
        (lambda: np.savez(path, **arrays, inital_state=1), "did you mean 'initial_state'"),
        (lambda: np.savez(path, *arrays.values()), "its arrays have no names"),
        (lambda: np.savez(path, transitions=arrays["transitions"]), "no array named 'reward'"),
        (lambda: np.savez(path, **arrays, safe_policy=None), "holds a Python object"),
        (lambda: np.savez(path, **arrays, format_version=3), "upgrade lcmdp_jax"),
        (lambda: path.write_text("reward,utility"), "not a whole .npz file"),
    ):
        write()
        with pytest.raises(ValueError, match=message):
            lc.load_problem(path)


@pytest.mark.parametrize("version", [-3, 0, 1.9, "one", [1, 1]])
def test_a_format_version_must_be_a_whole_number(version, tmp_path):
    np.savez(tmp_path / "odd.npz", **reference.table(), format_version=version)
    with pytest.raises(ValueError, match="must be a whole number from 1"):
        lc.load_problem(tmp_path / "odd.npz")


def test_a_tilde_means_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    lc.save_problem(lc.envs.factored(), "~/problem.npz")
    cmdp = lc.load_problem("~/problem.npz")
    lc.save_policy(cmdp.safe_policy, "~/policy.npz")
    data = reference.sweep(lc.Uniform(), cmdp, seeds=1, episodes=2, out="~/study")
    lc.save_results(lc.load_results("~/study"), "~/results.nc")
    lc.export_csv(data, "~/table.csv")
    assert lc.load_policy("~/policy.npz").shape == cmdp.reward.shape
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert len(list(tmp_path.glob("home/*"))) == 5


def test_no_flipped_bit_changes_what_a_file_gives(tmp_path):
    path, arrays = tmp_path / "arrays.npz", {"first": np.arange(3.0), "second": np.ones(2, bool), "third": np.int32(7)}
    write_arrays(path, arrays)
    whole, noticed = path.read_bytes(), 0
    for place, bit in np.ndindex(len(whole), 8):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        try:
            np.testing.assert_equal(read_arrays(path), arrays)
        except DamagedFileError:
            noticed += 1
    assert noticed > 4 * len(whole)
