"""What a real pair style can do, and `fix external` cannot."""

from pathlib import Path

import numpy as np
import pytest

from mlip import MLIPCalculator
from mlip.core.registry import ARCHITECTURES
from tests.integrations.lammps_runs import MEASURE, SCRIPT, assert_matches_ase, needs_lammps
from tests.integrations.tiny import alloy, tiny_model

pytestmark = needs_lammps
BOX, _, POTENTIAL = SCRIPT.partition("pair_style")
POTENTIAL = "pair_style" + POTENTIAL


def energy_of(atoms):
    return MLIPCalculator("a model.safetensors", dtype="float64").get_potential_energy(atoms)


def test_the_lines_may_be_included_in_a_loop_and_followed_by_replicate(run):
    Path("potential").write_text(POTENTIAL + "replicate 1 2 1\n")
    loop = "variable i loop 2\nlabel again\ninclude potential\nnext i\njump SELF again\n"
    assert run(BOX + "fix early all setforce NULL NULL NULL\n" + loop + MEASURE) == 0
    assert len(assert_matches_ase()) == 32


def test_another_style_may_lie_over_it_or_take_some_types(run):
    def total(style, *coefficients):
        lines = "".join(f"pair_coeff {line}\n" for line in coefficients)
        assert run(f"{BOX}pair_style {style}\n{lines}{MEASURE}") == 0
        return np.loadtxt("totals")

    model = "'a model.safetensors' Au H Cu"
    both = total("hybrid/overlay mlip soft 6.0", f"* * mlip {model}", "* * soft 0.3")
    np.testing.assert_allclose(both, total("mlip", f"* * {model}") + total("soft 6.0", "* * 0.3"), rtol=1e-11)
    part = total("hybrid mlip zero 5.0", "* * mlip 'a model.safetensors' NULL H Cu", "1 * zero")
    assert part[0] == pytest.approx(energy_of(alloy()[alloy().numbers == 29]), abs=1e-9)


def test_atoms_may_be_deposited_and_evaporate(run):
    changes = """\
change_box all z final -1 14 boundary p p f
region above block 2 5 1 3 7 10
region everywhere block INF INF INF INF INF INF
fix rain all deposit 5 3 4 1 region above near 2.0 vz -1 -1
fix dry all evaporate 10 1 everywhere 2
fix move all nve
run 21
unfix rain
unfix dry
"""
    assert run(SCRIPT + changes + MEASURE) == 0
    assert len(assert_matches_ase()) == 8 + 5 - 3


def test_bonded_atoms_still_see_each_other(run):
    box = """\
units metal
atom_style full
read_data alloy.data extra/bond/types 1 extra/bond/per/atom 9 extra/special/per/atom 40
bond_style zero
bond_coeff *
create_bonds single/bond 1 1 2
variable model string "a model.safetensors"
"""
    alloy().write("alloy.data", format="lammps-data", specorder=["Au", "H", "Cu"], masses=True, atom_style="full")
    assert run(box + POTENTIAL + MEASURE) == 0
    assert_matches_ase()


def test_the_energy_is_the_pair_energy_and_no_fix_is_added(run):
    assert run(SCRIPT + MEASURE + 'print "$(f_mlip)"\n') == 2
    assert run(SCRIPT + MEASURE + 'print "$(epair)" file own\n') == 0
    assert np.loadtxt("own") == pytest.approx(energy_of(alloy()))
    assert run(SCRIPT + "fix mlip all nve\nunfix mlip\n") == 0  # a fix of its own may have that name


def test_a_data_file_that_fix_external_wrote_can_be_read(run):
    assert run(BOX + "pair_style zero 4\npair_coeff * *\nwrite_data old.data\n") == 0
    assert "Pair Coeffs" in Path("old.data").read_text()
    assert run(SCRIPT.replace("read_data alloy.data", "pair_style mlip\nread_data old.data") + MEASURE) == 0
    assert_matches_ase()


FLUX = """\
change_box all boundary s s s
velocity all create 900 1
compute kinetic all ke/atom
compute potential all pe/atom
compute centroid all centroid/stress/atom NULL virial
compute flux all heat/flux kinetic potential centroid
thermo_style custom step c_flux[*]
dump moving all custom 1 moving id x y z vx vy vz
dump_modify moving sort id format float %.17g
run 0
print "$(c_flux[1]-c_flux[4]) $(c_flux[2]-c_flux[5]) $(c_flux[3]-c_flux[6])" file flux
"""


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "float64") for name in ARCHITECTURES.built_in), ("tesseral", "float32")]
)
def test_the_heat_flux_is_exact_for_one_layer(name, dtype, run):
    """Against the sum of rᵢ dEᵢ/dt, which needs a cluster."""
    tiny_model(Path("a model.safetensors"), name=name, layers=1)
    assert run(SCRIPT + FLUX, "--dtype", dtype) == 0
    positions, velocities = np.split(np.loadtxt("moving", skiprows=9)[:, 1:], 2, axis=1)
    atoms, calculator, found = alloy(), MLIPCalculator("a model.safetensors", dtype="float64"), []
    atoms.pbc = False
    for time in (-1e-5, 1e-5, 0):
        atoms.positions = positions + time * velocities
        found.append(calculator.get_property("energies", atoms))
    rates = (found[1] - found[0]) / 2e-5 + (calculator.results["forces"] * velocities).sum(1)
    error = np.linalg.norm(np.loadtxt("flux") - rates @ positions) / np.linalg.norm(rates @ positions)
    assert error < 1e-4


def test_a_heat_flux_that_would_not_be_exact_is_refused(run, capsys):
    assert run(SCRIPT + FLUX) == 2
    assert "in torch it needs a model of one layer" in capsys.readouterr().err and not Path("flux").exists()
    tiny_model(Path("a model.safetensors"), layers=1)
    assert run(SCRIPT + "compute unused all centroid/stress/atom NULL virial\n" + FLUX.replace("centroid/", "")) == 2
    assert "give it `compute centroid all centroid/stress/atom NULL virial`" in capsys.readouterr().err


@pytest.mark.parametrize("compute", ["group/group all", "born/matrix", "pair/local eng", "stress/mop x center conf"])
def test_a_compute_that_would_see_nothing_is_refused(run, capsys, compute):
    assert run(f"{SCRIPT}compute pairs all {compute}\nrun 0\n") == 2
    assert compute.split()[0] in capsys.readouterr().err.partition("Last")[0]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-5), ("float32", 0.01)], ids=["torch", "native"])
def test_a_strain_of_the_atoms_and_ghosts_alone_is_seen(run, dtype, tolerance):
    """`fix numdiff/virial` and `compute born/matrix numdiff` leave the box as it is."""
    tiny_model(Path("a model.safetensors"), name="tesseral", layers=1)
    by_differences = "fix strain all numdiff/virial 1 1e-4\n" + MEASURE
    by_differences += f'print "{" ".join(f"$(f_strain[{n}])" for n in range(1, 7))}" file differences\n'
    assert run(SCRIPT + by_differences, "--dtype", dtype) == 0
    pressure = np.loadtxt("totals")[1:]
    np.testing.assert_allclose(np.loadtxt("differences"), pressure, atol=tolerance * np.abs(pressure).max(), rtol=0)
