"""The pair style under a real mpirun, against ASE and against one rank."""

import functools
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.io import read

from mlip import MLIPCalculator, UserError
from mlip.core.registry import ARCHITECTURES
from mlip.integrations.lammps import script as lammps_script
from mlip.system.launcher import Launch
from tests.integrations.lammps_runs import BAR, mpirun, needs_lammps
from tests.integrations.tiny import alloy, tiny_model, with_uncertainty
from tests.paths import ROOT
from tests.ranks import run

pytestmark = needs_lammps
MODELS = {name: {"name": name, "layers": 3 if name == "tesseral" else 2} for name in ARCHITECTURES.built_in}
MODELS["shallow"] = {"name": "tesseral", "layers": 1}
CASE = """\
clear
{newton}
units metal
atom_modify map yes
boundary {boundary}
processors {grid}
read_data {box}.data
pair_style mlip
pair_coeff * * {model}.safetensors Au Cu
include measure
dump all all custom 15 ${{out}}-{model}-{box} id x y z fx fy fz c_each c_stress[*] f_watch proc
dump_modify all sort id format float %.17g
run 0
print "$(pe) $(c_virial[1]) $(c_virial[2]) $(c_virial[3]) $(c_virial[6]) $(c_virial[5]) $(c_virial[4])" &
    file ${{out}}-{model}-{box}.totals
"""
MEASURE = """\
compute virial all pressure NULL virial
compute each all pe/atom
fix watch all mlip/watch file ${out}-watched.xyz every 15
compute stress all stress/atom NULL virial
thermo_style custom step pe c_virial[*]
"""
WITHOUT_GOLD, LESS = ("tesseral", "shallow"), MEASURE.replace("${out}", "${out}less")
MOVE = """\
velocity all create 2000 1 loop geom
velocity all set 100 0 0 sum yes
timestep 0.002
fix 1 all nve
run 15
"""


def boxes():
    thin, slab = alloy()[[0, 1, 4, 6]], alloy().repeat((1, 2, 1))
    thin.cell = [[7.6, 0, 0], [0.4, 3.9, 0], [0.3, -0.2, 2.6]]
    slab.cell[2], slab.pbc[2] = (0, 0, 40), False
    slab.positions[:, 2] += 3
    return {"triclinic": alloy().repeat((2, 2, 2)), "thin": thin, "slab": slab}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lammps")
    for name, settings in MODELS.items():
        with_uncertainty(tiny_model(folder / f"{name}.safetensors", **settings))
    for name, atoms in boxes().items():
        atoms.write(folder / f"{name}.data", format="lammps-data", specorder=["Au", "Cu"], masses=True)
    cases = []
    for model in MODELS:
        for box in boxes():
            layout = {"boundary": "p p f", "grid": "1 1 *"} if box == "slab" else {"boundary": "p p p", "grid": "* * *"}
            cases.append(
                CASE.format(model=model, box=box, newton="newton off" if box == "thin" else "newton on", **layout)
            )
            cases.append(MOVE if (model, box) == ("tesseral", "triclinic") else "")
    for model in WITHOUT_GOLD:
        case = CASE.format(model=model, box="triclinic", newton="", boundary="p p p", grid="* * *")
        exclude = "group gold type 1\nneigh_modify exclude group gold all\nrun 0"
        cases.append(case.replace("${out}", "${out}less").replace("run 0", exclude).replace("include measure\n", LESS))
    (folder / "in.all").write_text("".join(cases))
    (folder / "measure").write_text(MEASURE)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    @functools.cache
    def of(ranks, dtype):
        return mpirun(ranks, "in.all", "--dtype", dtype, "-var", "out", f"{ranks}{dtype}", cwd=folder)

    def frames(ranks, model, box, dtype="float64", variant=""):
        """[dumps, atoms, columns], and the totals."""
        assert of(ranks, dtype).returncode == 0 and not of(ranks, dtype).stderr, of(ranks, dtype).stderr
        path = folder / f"{ranks}{dtype}{variant}-{model}-{box}"
        rows = [line.split() for line in path.read_text().splitlines()]
        table = np.array([row for row in rows if len(row) == 16], float)
        return table.reshape(-1, len(boxes()[box]), 16), np.loadtxt(f"{path}.totals")

    return frames


def assert_matches_ase(folder, model, box, dumps, totals, tolerance, kept=slice(None)):
    structure, columns = boxes()[box][kept], dumps[0][kept]
    atoms = Atoms(structure.numbers, columns[:, 1:4], cell=structure.cell, pbc=structure.pbc)
    atoms.calc = MLIPCalculator(folder / f"{model}.safetensors", device="cpu", dtype="float64", uncertainty=True)
    assert np.abs(atoms.get_forces()).max() > 0.01
    found = {
        "energy": totals[0],
        "forces": columns[:, 4:7],
        "energies": columns[:, 7],
        "forces_uncertainty": columns[:, 14],
        "stress": -BAR * totals[1:],
        "stresses": BAR * columns[:, [8, 9, 10, 13, 12, 11]] / atoms.get_volume(),
    }
    for name, values in found.items():
        np.testing.assert_allclose(values, atoms.calc.results[name], atol=tolerance, rtol=0, err_msg=name)
    np.testing.assert_allclose(found["stresses"].sum(0), found["stress"], atol=tolerance, rtol=0)


RANKS = [1, 2, pytest.param(4, marks=pytest.mark.slow)]


@pytest.mark.parametrize("box", boxes())
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("ranks", RANKS)
def test_it_gives_what_ase_gives(ranks, model, box, results, folder):
    dumps, totals = results(ranks, model, box)
    assert_matches_ase(folder, model, box, dumps, totals, 1e-9)
    owners = len(set(dumps[0, :, -1]))
    assert owners == {"triclinic": ranks, "slab": 1}.get(box, owners)


@pytest.mark.slow
@pytest.mark.parametrize("box", boxes())
@pytest.mark.parametrize("model", MODELS)
def test_so_it_does_in_float32_where_tesseral_runs_natively(model, box, results, folder):
    assert_matches_ase(folder, model, box, *results(2, model, box, "float32"), 1e-4)


@pytest.mark.parametrize("model", WITHOUT_GOLD)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-9), pytest.param("float32", 1e-4, marks=pytest.mark.slow)]
)
def test_excluded_atoms_count_as_deleted_on_two_ranks(model, dtype, tolerance, results, folder):
    dumps, totals = results(2, model, "triclinic", dtype, "less")
    is_copper = boxes()["triclinic"].numbers == 29
    assert_matches_ase(folder, model, "triclinic", dumps, totals, tolerance, is_copper)
    assert not dumps[0, ~is_copper, 4:15].any()


@pytest.mark.parametrize("ranks", RANKS[1:])
def test_a_run_in_which_atoms_change_ranks_agrees_with_one_rank(ranks, results):
    (first, *_, last), alone = results(ranks, "tesseral", "triclinic")[0], results(1, "tesseral", "triclinic")[0]
    assert (first[:, -1] != last[:, -1]).sum() > 5
    np.testing.assert_allclose(last[:, 4:8], alone[-1][:, 4:8], atol=1e-8, rtol=0)


@pytest.mark.parametrize("ranks", RANKS)
def test_the_watch_saves_whole_frames_in_the_order_of_the_ids(ranks, results, folder):
    dumps = [(box, one) for model in MODELS for box in boxes() for one in results(ranks, model, box)[0]]
    for (box, columns), atoms in zip(dumps, read(folder / f"{ranks}float64-watched.xyz", ":"), strict=True):
        assert (atoms.numbers == boxes()[box].numbers).all() and (atoms.pbc == boxes()[box].pbc).all()
        np.testing.assert_allclose(atoms.cell, boxes()[box].cell, atol=1e-9)
        np.testing.assert_allclose(atoms.positions, columns[:, 1:4], atol=1e-7)
        np.testing.assert_allclose(atoms.arrays["MLIP_forces_uncertainty"], columns[:, 14], atol=1e-7)
        assert atoms.calc is None and list(atoms.info) == ["MLIP_step"]


START = "units metal\nboundary p p f\nprocessors 1 1 *\nread_data slab.data\npair_style mlip\n"
MODEL = "pair_coeff * * painn.safetensors Au Cu\n"
LONG_RANGE = ROOT / "tests/fixtures/format-3/schnet.safetensors"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("commands", "status", "message"),
    [
        (MODEL + "set atom 1*2 x 1 y 1 z 1\nfix 1 all nve\nrun 1000000", 1, "the forces at step 0 are not finite"),
        (f"pair_style mlip head a\npair_coeff * * {LONG_RANGE} Au Cu", 2, "electrostatics runs on one rank only"),
        (MODEL + "rnu 0", 2, "Unknown command"),
        (MODEL + "neigh_modify one 5 page 100\nrun 0", 2, "Neighbor list overflow"),  # on the rank that has atoms
    ],
)
def test_a_mistake_on_one_rank_ends_all_with_one_message(commands, status, message, folder, tmp_path):
    (tmp_path / "in.bad").write_text(START + commands + "\n")
    result = mpirun(2, tmp_path / "in.bad", cwd=folder)
    assert (result.returncode, result.stderr.count(message), result.stderr.count("error: ")) == (status, 1, 1), (
        result.stderr
    )
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_so_does_a_rank_that_fails_before_the_script_begins(folder, tmp_path):
    (folder / "in.here").write_text(START + MODEL + "run 0\n")
    each = [sys.executable, "-m", "mlip", "lammps", "in.here", "-screen", "none"]
    first, second = (["-n", "1", "-wdir", place, *each] for place in (folder, tmp_path))
    command = [Path(sys.executable).with_name("mpirun"), *first, ":", *second]
    result = run(command, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert result.returncode and result.stderr.count("cannot read the LAMMPS script in.here") == 1


@pytest.mark.slow
def test_the_style_is_built_once_for_all_ranks(folder, tmp_path, monkeypatch):
    (compiler := tmp_path / "compiler").write_text(f'#!/bin/sh\necho >> {tmp_path}/calls\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    (tmp_path / "in.one").write_text(START + MODEL + "run 0\n")
    assert mpirun(2, tmp_path / "in.one", cwd=folder).returncode == 0
    assert (tmp_path / "calls").read_text() == "\n"
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("MLIP_CACHE_DIR", str(tmp_path / "empty"))
    result = mpirun(2, tmp_path / "in.one", cwd=folder)
    assert result.returncode and result.stderr.count("several ranks need the real pair style") == 1


ON_MOCK_GPUS = """\
import os, sys, types, torch
from mlip.cli.main import main
gpus, is_own = int(sys.argv[1]), sys.argv[2] == "own"
torch.cuda.device_count, torch.backends.cuda.is_built = lambda: gpus, lambda: False
torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(uuid=os.environ["PMI_RANK"] if is_own else "A")
sys.exit(main(["lammps", "in.gpus", "-screen", "none", *sys.argv[3:]]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("words", "status"), [("1 shared", 2), ("1 own", 0)])
def test_ranks_may_not_share_a_gpu(words, status, tmp_path):
    (tmp_path / "in.gpus").write_text("units metal\n")
    command = [Path(sys.executable).with_name("mpirun"), "-n", "2", sys.executable, "-c", ON_MOCK_GPUS, *words.split()]
    result = run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    message = "2 ranks would share 1 GPU(s); start one rank per GPU, or set --device cpu"
    assert (result.returncode, result.stderr.count(message)) == (status, bool(status)), result.stderr


def test_more_ranks_than_gpus_names_this_commands_switch(monkeypatch, tmp_path):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("lammps.lammps.extract_setting", lambda *_: 3)
    (script := tmp_path / "in.gpus").write_text("units metal\n")
    with pytest.raises(UserError, match=r"3 ranks would share 2 GPU.* --device cpu$"):
        lammps_script.run_script(
            script, ["-screen", "none", "-log", "none"], Launch("MPICH", 0, 3, 0, 3), "auto", "float32", False
        )
