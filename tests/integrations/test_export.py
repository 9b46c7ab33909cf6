"""What `mlip export` writes, in the plain `lmp`, with no Python on its path."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from ase import units
from ase.build import bulk
from ase.mep import NEB
from ase.optimize import BFGS, FIRE

import mlip
from mlip.cli.main import main
from mlip.inference.native.compiler import ENGINE
from mlip.integrations.lammps.pair import mpich_files
from tests.integrations.lammps_runs import BAR, needs_lammps
from tests.integrations.tiny import alloy, tiny_model, with_uncertainty
from tests.paths import FIXTURES, SHIPPED
from tests.ranks import run

pytestmark = needs_lammps
KCAL = 23.060549
START = """\
plugin load out/mlipplugin.so
units metal
atom_modify map yes
read_data alloy.data
pair_style mlip
pair_coeff * * out/potential.mlip Au Cu
"""
MEASURE = """\
set group all vx 0 vy 0 vz 0
velocity all create 900 1 loop geom
compute virial all pressure NULL virial
compute each all pe/atom
compute kinetic all ke/atom
compute centroid all centroid/stress/atom NULL virial
compute flux all heat/flux kinetic each centroid
fix watch all mlip/watch file watched.xyz
thermo_style custom step pe c_virial[*] c_flux[*]
dump last all custom 1 atoms.dump id fx fy fz vx vy vz f_watch
dump_modify last sort id format float %.17g
run 0
print "$(pe) $(c_virial[1]) $(c_virial[2]) $(c_virial[3]) $(c_virial[6]) $(c_virial[5]) $(c_virial[4]) &
    $(c_flux[1]-c_flux[4]) $(c_flux[2]-c_flux[5]) $(c_flux[3]-c_flux[6])" file totals
"""


def package():
    return Path(importlib.util.find_spec("lammps").origin).parent


def lmp(script, *words, ranks=1):
    Path("in.test").write_text(script)
    launcher = [Path(sys.executable).with_name("mpirun"), "-n", ranks] if ranks > 1 else []
    environment = {"PATH": "/nonexistent", "LD_LIBRARY_PATH": str(mpich_files("libmpi.so.12")[0].parent)}
    return run([*launcher, package() / "lmp", "-in", "in.test", *words], cwd=Path.cwd(), env=environment)


def assert_runs(script, *words, ranks=1):
    result = lmp(script, *words, ranks=ranks)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    model = with_uncertainty(tiny_model(folder / "model.safetensors", name="tesseral", layers=3))
    assert main(["export", str(model), "--output", str(folder / "out")]) == 0
    return folder


@pytest.fixture(autouse=True)
def atoms(exported, tmp_path, monkeypatch):
    shutil.copytree(exported, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    atoms = alloy().repeat((2, 2, 2))
    atoms.write("alloy.data", format="lammps-data", specorder=["Au", "Cu"], masses=True)
    atoms.calc = mlip.MLIPCalculator("model.safetensors", device="cpu", dtype="float64", uncertainty=True)
    return atoms


def assert_measured(atoms, energy=1.0, pressure=BAR, time=1000 * units.fs):
    totals, columns = np.loadtxt("totals"), np.loadtxt("atoms.dump", skiprows=9)
    assert totals[0] / energy == pytest.approx(atoms.get_potential_energy(), abs=1e-4)
    np.testing.assert_allclose(columns[:, 1:4] / energy, atoms.get_forces(), atol=2e-5)
    np.testing.assert_allclose(-pressure * totals[1:7], atoms.get_stress(), atol=1e-6)
    np.testing.assert_allclose(columns[:, 7], atoms.calc.results["forces_uncertainty"], rtol=1e-4)
    atoms.set_velocities(columns[:, 4:7] / time)
    flux = atoms.calc.get_property("virial_heat_flux", atoms)
    assert np.linalg.norm(totals[7:] / energy / time - flux) < 1e-4 * np.linalg.norm(flux)


@pytest.mark.parametrize("ranks", [1, 2, pytest.param(4, marks=pytest.mark.slow)])
def test_it_gives_the_forces_stress_uncertainty_and_heat_flux_of_ase(ranks, atoms):
    assert_runs(START + MEASURE, ranks=ranks)
    assert_measured(atoms)
    assert Path("watched.xyz").read_text().count("Au ") == 24


def test_so_it_does_in_real_units_after_a_clear_and_under_mlip_lammps(atoms):
    script = START.replace("units metal", "clear\nunits real") + MEASURE
    assert_runs(script)
    assert_measured(atoms, KCAL, 1.01325 * BAR, units.fs)
    for model in ("out/potential.mlip", "model.safetensors"):
        Path("totals").unlink()
        Path("in.test").write_text(script.partition("\n")[2].replace("out/potential.mlip", model))
        assert main(["lammps", "in.test", "--device", "cpu", "-screen", "none"]) == 0
        assert_measured(atoms, KCAL, 1.01325 * BAR, units.fs)


def test_dispersion_may_lie_over_it(atoms):
    def energy(style, *lines):
        coefficients = "".join(f"pair_coeff * * {line}\n" for line in lines)
        assert_runs(f"{START}pair_style {style}\n{coefficients}run 0\nprint $(pe) file energy\n")
        return np.loadtxt("energy")

    d3 = "dispersion/d3 bj pbe 12 8"
    both, alone = (
        energy(f"hybrid/overlay mlip {d3}", "mlip out/potential.mlip Au Cu", "dispersion/d3 Au Cu"),
        energy(d3, "Au Cu"),
    )
    assert alone < -1 and both - alone == pytest.approx(atoms.get_potential_energy(), abs=1e-4)


def test_atoms_are_inserted_and_swapped_as_in_torch():
    moves = """\
pair_style mlip origin atoms
fix swap all atom/swap 1 4 7 3000 ke no types 1 2
fix insert all gcmc 1 6 0 2 11 3000 0.0 0.0 full_energy
run 4
print "$(atoms) $(f_swap[2]) $(f_insert[4]) $(f_insert[6]) $(pe)" file outcome
"""
    assert_runs(START + moves)
    found = np.loadtxt("outcome")
    Path("in.test").write_text(START.partition("\n")[2].replace("out/potential.mlip", "model.safetensors") + moves)
    assert main(["lammps", "in.test", "--dtype", "float64", "-screen", "none"]) == 0
    assert found == pytest.approx(np.loadtxt("outcome"), abs=1e-3) and found[1] > 0 and found[2] + found[3] > 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("out/potential.mlip", "model.safetensors", "is no potential that `mlip export` wrote"),
        ("out/potential.mlip", "short.mlip", "short.mlip is damaged: its checksum is wrong"),
        ("out/potential.mlip", "out", "out is no potential|cannot be read"),
        ("out/potential.mlip", "absent.mlip", "absent.mlip does not exist"),
        ("Au Cu", "Au", "each of the 2 atom type"),
        ("Au Cu", "Au Cu Cu", "each of the 2 atom type"),
        ("Au Cu", "Au Si", "has Si, which the model does not know; it knows H O Cu Au"),
        ("Au Cu", "Cu Au", "type 1 Cu, but its mass of 196.967 is that of Au"),
        ("units metal", "units si", "use `units metal` or `units real`"),
        ("pair_style mlip", "pair_style mlip head a", "give a head, charge or spin to `mlip export`"),
        ("centroid/stress", "stress", "give it `compute centroid all centroid/stress/atom"),
        ("run 0", "fix mc all gcmc 1 1 0 2 1 600 0 0 pressure 1\nrun 0", "add `origin atoms`"),
        ("run 0", "set atom 1*2 x 1 y 1 z 1\nrun 0", "the forces at step 0 are not finite"),
    ],
)
def test_a_mistake_is_explained(old, new, message):
    Path("short.mlip").write_bytes(Path("out/potential.mlip").read_bytes()[:-8])
    result = lmp((START + MEASURE).replace(old, new))
    assert result.returncode == 1 and any(one in result.stdout for one in message.split("|")), result.stdout[-1000:]


def test_the_head_and_state_are_chosen_at_the_export(capsys):
    assert main(["export", str(FIXTURES / "format-4/painn.safetensors"), "--output", "out"]) == 2
    assert "because its architecture is painn" in capsys.readouterr().err
    model = str(FIXTURES / "format-5-tesseral-3/tesseral-l3-mup.safetensors")
    assert main(["export", model, "--output", "out"]) == 2
    assert "choose one with --head NAME" in capsys.readouterr().err
    assert main(["export", model, "--output", "out", "--head", "b", "--charge", "1", "--spin", "2"]) == 0
    assert_runs(START + MEASURE)
    atoms = alloy().repeat((2, 2, 2))
    atoms.info |= {"charge": 1, "spin": 2}
    atoms.calc = mlip.MLIPCalculator(model, device="cpu", dtype="float64", head="b", uncertainty=True)
    assert_measured(atoms)
    assert 'head="b" charge=1.0 spin=2.0' in Path("watched.xyz").read_text()


def test_a_potential_of_format_1_gives_what_its_model_does():
    """It is the export of the same model, with the same head and state, as above."""
    assert_runs(START.replace("out/potential.mlip", str(FIXTURES / "potential-format-1/potential.mlip")) + MEASURE)
    atoms, model = alloy().repeat((2, 2, 2)), FIXTURES / "format-5-tesseral-3/tesseral-l3-mup.safetensors"
    atoms.info |= {"charge": 1, "spin": 2}
    atoms.calc = mlip.MLIPCalculator(model, device="cpu", dtype="float64", head="b", uncertainty=True)
    assert_measured(atoms)


def test_without_a_compiler_all_but_the_plugin_is_written(without_compiler, capsys):
    assert main(["export", "model.safetensors", "--output", "new"]) == 2
    assert "potential.mlip is written, but the plugin is not: there is no compiler" in capsys.readouterr().err
    assert Path("new/potential.mlip").read_bytes() == Path("out/potential.mlip").read_bytes()
    assert Path("new/plugin-source", ENGINE.name).exists()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cmake"), reason="there is no CMake")
def test_the_sources_build_elsewhere_and_a_build_for_another_processor_or_lammps_says_so(atoms):
    def build(date, processor):
        settings = [
            f"-DLAMMPS_HEADERS={package() / 'include/lammps'}",
            f"-DLAMMPS_DATE={date}",
            f"-DPROCESSOR={processor} -O0",
        ]
        settings.append(f"-DMPI_CXX_COMPILER={Path(sys.executable).with_name('mpicxx')}")
        for words in (["-S", "out/plugin-source", "-B", "build", *settings], ["--build", "build"]):
            result = run(["cmake", *words], cwd=Path.cwd(), env=os.environ)
            assert result.returncode == 0, result.stdout + result.stderr
        return lmp((START + MEASURE).replace("out/mlipplugin", "build/mlipplugin"))

    assert build(20250722, "-march=native").returncode == 0
    assert_measured(atoms)
    has_avx2_only = torch.backends.cpu.get_cpu_capability() == "AVX2"
    result = build(20240829, "-march=x86-64-v4" if has_avx2_only else "")
    cause = "AVX-512, which this processor lacks" if has_avx2_only else "another version or build of LAMMPS"
    assert result.returncode == 1 and f"the mlip plugin was built for {cause}" in result.stderr


@pytest.mark.slow
def test_a_vacancys_barrier_on_four_partitions_is_that_of_ase():
    model = mlip.train(SHIPPED / "copper_gold", "experiment=md", "trainer.max_epochs=10", "run_dir=run")
    assert main(["export", "run", "--output", "out"]) == 0
    first = bulk("Cu", a=3.6, cubic=True).repeat(2)
    site = first.pop(0).position
    last = first.copy()
    last.positions[0] = site
    for end in first, last:
        end.positions += 0.9
        end.calc = model.calculator()
        BFGS(end, logfile=None).run(0.001)
    band = NEB([first, first.copy(), last], climb=True, method="improvedtangent")
    band.interpolate()
    band.images[1].calc = model.calculator()
    assert FIRE(band, logfile=None).run(0.002, steps=500)
    barrier = band.images[1].get_potential_energy() - first.get_potential_energy()

    first.write("alloy.data", format="lammps-data", specorder=["Au", "Cu"], masses=True)
    np.savetxt("last", np.c_[1:32, last.positions], fmt="%d %f %f %f", header="31", comments="")
    search = "fix band all neb 1.0\nmin_style fire\ntimestep 0.01\nneb 0 0.005 200 1000 20 final last\n"
    assert_runs(START + search, "-partition", "4x1", ranks=4)
    found = float(Path("log.lammps").read_text().splitlines()[-1].split()[6])
    print(f"barriers: {found:.4f} eV in LAMMPS, {barrier:.4f} in ASE")
    assert barrier > 0.2 and found == pytest.approx(barrier, abs=0.01)
