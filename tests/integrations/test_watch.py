"""The watch on dynamics, in ASE and in LAMMPS. test_lammps_ranks.py holds each atom's value there to ASE's."""

from pathlib import Path

import numpy as np
import pytest
from ase import units
from ase.filters import FrechetCellFilter
from ase.io import read
from ase.md.verlet import VelocityVerlet
from ase.optimize import FIRE

import mlip
from mlip.cli.main import main
from tests.integrations.lammps_runs import mpirun, needs_lammps
from tests.integrations.tiny import alloy, tiny_model, with_uncertainty
from tests.paths import ROOT

STEPS = 12
START = "units metal\nread_data alloy.data\npair_style mlip\npair_coeff * * model.safetensors Au Cu\n"
RUN = f"""\
timestep 0.002
fix move all nve
fix watch all mlip/watch limit ${{limit}} file ${{stop}}.xyz stop ${{stop}}
run {STEPS}
print "$(step) $(f_watch)" file ${{stop}}.end
unfix watch
run 2
print "$(step)" append ${{stop}}.end
"""


def moving():
    """Two of its atoms are about to collide."""
    atoms = alloy()
    velocities = np.zeros((len(atoms), 3))
    velocities[1] = 0.01 / units.fs * (atoms.positions[0] - atoms.positions[1])
    atoms.set_velocities(velocities)
    return atoms


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    moving().write("alloy.data", format="lammps-data", specorder=["Au", "Cu"], masses=True, velocities=True)
    return mlip.load(with_uncertainty(tiny_model(Path("model.safetensors"))), "cpu", "float64")


def watched(model, limit, **options):
    atoms = moving()
    atoms.info["REF_energy"], atoms.arrays["REF_forces"] = -1.0, np.ones((len(atoms), 3))
    atoms.calc = model.calculator(uncertainty=True)
    dynamics = VelocityVerlet(atoms, 2 * units.fs)
    dynamics.attach(watch := mlip.Watch(dynamics, limit, **options))
    dynamics.run(STEPS)
    return dynamics, watch


@pytest.fixture
def course(model):
    """Every frame of the run, a limit that it passes on the way, and the steps that are beyond it."""
    watched(model, 0, file="all.xyz")
    frames = read("all.xyz", ":")
    worst = np.array([atoms.arrays["MLIP_forces_uncertainty"].max() for atoms in frames])
    limit = (worst[0] + worst.max()) / 2
    beyond = np.flatnonzero(worst > limit).tolist()
    assert len(frames) == STEPS + 1 and 0 < beyond[0] < beyond[-1]
    return frames, limit, beyond


def test_it_saves_the_frames_beyond_the_limit_with_no_labels(model, course):
    frames, limit, beyond = course
    dynamics, watch = watched(model, limit, file="some.xyz")
    assert (dynamics.nsteps, watch.steps) == (STEPS, beyond) and watch.worst > limit
    for step, atoms in zip(beyond, read("some.xyz", ":"), strict=True):
        assert atoms == frames[step] and atoms.calc is None and atoms.info == {"MLIP_step": step}
        assert set(atoms.arrays) == {"numbers", "positions", "MLIP_forces_uncertainty"}
        expected = model.predict(atoms, uncertainty=True)["forces_uncertainty"]
        np.testing.assert_allclose(atoms.arrays["MLIP_forces_uncertainty"], expected, atol=1e-6)


def test_it_stops_there_and_the_run_can_go_on(model, course):
    _, limit, beyond = course
    dynamics, watch = watched(model, limit, stop=True)
    assert (dynamics.nsteps, watch.steps) == (beyond[0], beyond[:1])
    dynamics.run(STEPS)
    assert watch.steps == beyond[:2]
    assert watched(model, 1e-9, stop=True)[0].nsteps == 0


def test_it_watches_a_relaxation_of_the_cell_and_keeps_the_head_and_state(tmp_path):
    folder = ROOT / "tests/fixtures/format-4"
    atoms = read(folder / "probe.xyz")
    atoms.calc = mlip.MLIPCalculator(folder / "painn.safetensors", device="cpu", head="b", uncertainty=True)
    optimizer = FIRE(FrechetCellFilter(atoms), logfile=None)
    optimizer.attach(mlip.Watch(optimizer, 0, file=tmp_path / "a.xyz"))
    optimizer.run(1e-9, steps=2)
    saved = read(tmp_path / "a.xyz")
    assert saved.info == {"head": "b", "charge": 1, "spin": 2, "MLIP_step": 2}
    np.testing.assert_allclose(saved.cell, atoms.cell)


def test_a_mistake_is_refused_before_the_run(model):
    for limit, options, message in [
        (-1, {}, "limit=-1"),
        (0, {"stop": True}, "in order to stop"),
        (1, {"file": "no/such.xyz"}, "cannot write .*such.xyz"),
    ]:
        with pytest.raises(mlip.UserError, match=message):
            watched(model, limit, **options)
    atoms = alloy()
    atoms.calc = model.calculator()
    with pytest.raises(mlip.UserError, match="uncertainty=True"):
        mlip.Watch(VelocityVerlet(atoms, 1), 1)


def lammps(script, *words):
    Path("in.test").write_text(script)
    return main(["lammps", "in.test", "--dtype", "float64", "-screen", "none", *words])


@needs_lammps
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_lammps_saves_and_stops_where_ase_does(ranks, course, tmp_path):
    frames, limit, beyond = course
    script = "clear\n".join((START + RUN).replace("${stop}", stop) for stop in ("no", "yes"))
    Path("in.test").write_text(script := script.replace("${limit}", str(limit)))
    status = lammps(script) if ranks == 1 else mpirun(ranks, "in.test", "--dtype", "float64", cwd=tmp_path).returncode
    assert status == 0
    for stop, steps, end in (("no", beyond, STEPS), ("yes", beyond[:1], beyond[0])):
        for step, atoms in zip(steps, read(f"{stop}.xyz", ":"), strict=True):
            assert atoms.info == {"MLIP_step": step}
            found, expected = (one.arrays["MLIP_forces_uncertainty"] for one in (atoms, frames[step]))
            np.testing.assert_allclose(found, expected, rtol=1e-5)
        worst = frames[end].arrays["MLIP_forces_uncertainty"].max()
        assert list(map(float, Path(f"{stop}.end").read_text().split())) == pytest.approx([end, worst, end + 2], 1e-5)


@needs_lammps
def test_a_watch_may_begin_after_a_run_and_sees_only_its_group(model, monkeypatch):
    compiled = []
    monkeypatch.setattr("mlip.inference.eager.try_compiling", lambda _, asked: compiled.append("descriptors" in asked))
    watch = (
        "run 0\nrun 0\ngroup gold type 1\nfix watch gold mlip/watch\nminimize 0 0 0 0\nprint $(f_watch) file worst\n"
    )
    assert lammps(START + watch, "--compile") == 0 and compiled == [False, True]
    expected = model.predict(alloy(), uncertainty=True)["forces_uncertainty"][alloy().numbers == 79]
    assert np.loadtxt("worst") == pytest.approx(expected.max())


@needs_lammps
def test_an_atom_of_another_style_is_saved_as_x_with_no_uncertainty(model):
    styles = "pair_style hybrid mlip zero 3\npair_coeff * * mlip model.safetensors NULL Cu\npair_coeff 1 * zero\n"
    assert lammps(f"units metal\nread_data alloy.data\n{styles}fix w all mlip/watch file a.xyz\nrun 0\nrun 0\n") == 0
    (saved,), is_copper = read("a.xyz", ":"), alloy().numbers == 29
    assert (saved.numbers == 29 * is_copper).all() and not saved.arrays["MLIP_forces_uncertainty"][~is_copper].any()
    expected = model.predict(alloy()[is_copper], uncertainty=True)["forces_uncertainty"]
    np.testing.assert_allclose(saved.arrays["MLIP_forces_uncertainty"][is_copper], expected, atol=1e-7)


@needs_lammps
@pytest.mark.parametrize(
    ("script", "message"),
    [
        (START + "fix w all mlip/watch limit", "must be `fix ID GROUP mlip/watch"),
        (START + "fix w all mlip/watch stop yes", "a limit in order to stop"),
        (START + "fix w all mlip/watch file no/such.xyz", "cannot write the watch's frames to no/such.xyz"),
        (START + "pair_style zero 3\npair_coeff * *\nfix w all mlip/watch", "needs `pair_style mlip`"),
        (START.replace("model", "old") + "fix w all mlip/watch", "mlip calibrate"),
    ],
)
def test_a_mistake_in_a_script_is_explained(script, message, model, capsys):
    tiny_model(Path("old.safetensors"))
    assert lammps(script + "\nrun 0\n") == 2
    assert message in capsys.readouterr().err


@needs_lammps
def test_fix_external_cannot_watch(model, without_compiler, capsys):
    assert lammps(START + "fix w all mlip/watch\nrun 0\n") == 2
    assert "it needs the real pair style" in capsys.readouterr().err
