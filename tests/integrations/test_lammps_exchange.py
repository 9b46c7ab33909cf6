"""Atoms that LAMMPS inserts, swaps and deletes, or only excludes from its lists."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms, units

from mlip import MLIPCalculator
from mlip.models.file.model_file import read_model
from tests.integrations.lammps_runs import BAR, MEASURE, SCRIPT, needs_lammps
from tests.integrations.tiny import alloy, tiny_model
from tests.paths import ROOT

pytestmark = needs_lammps
GCMC = (Path(__file__).parent / "scripts/gcmc.in").read_text()
COUNT = 'print "$(atoms) $(pe) $(f_mc[3]) $(f_mc[4]) $(f_mc[5]) $(f_mc[6])" file counts\n'
GAS = """\
units metal
atom_style molecular
atom_modify map yes
region box block 0 9 0 9 0 9
create_box 1 box
mass 1 63.546
pair_style mlip
pair_coeff * * ${M} Cu
molecule dimer dimer.txt
fix mc all gcmc 1 20 0 0 4711 600 ${mu} 0.0 mol dimer
run 6
"""
DIMER = "a dimer\n\n2 atoms\n\nCoords\n\n1 0 0 0\n2 1.5 0 0\n\nTypes\n\n1 1\n2 1\n"
LONG_RANGE = ROOT / "tests/fixtures/format-3/tesseral.safetensors"  # it has several states too


def model_with_zero(lone_energy):
    """Return the name of one and the same model, but with this energy for a lone copper atom."""
    path = tiny_model(Path(f"{lone_energy}.safetensors"), name="tesseral", layers=1)
    shift = lone_energy - MLIPCalculator(path, dtype="float64").get_potential_energy(Atoms("Cu"))
    file = read_model(path)
    references = {"reference_energies": file.tensors["reference_energies"] + shift}
    dataclasses.replace(file, tensors=file.tensors | references).save(path)
    return str(path)


@pytest.fixture
def bond(run):
    """Write the molecule's file, and return its energy less that of its lone atoms."""
    Path("dimer.txt").write_text(DIMER)
    dimer = Atoms("Cu2", [(0, 0, 0), (1.5, 0, 0)])
    return MLIPCalculator(model_with_zero(0), dtype="float64").get_potential_energy(dimer)


def outcome(run, script, lone_energy, mu, *words):
    """Return the atoms, the energy less that of as many lone atoms, and the insertions and deletions tried and made."""
    assert run(script + COUNT, "-var", "M", model_with_zero(lone_energy), "-var", "mu", str(mu), *words) == 0
    atoms, energy, *moves = np.loadtxt("counts")
    return [atoms, energy - atoms * lone_energy * ("origin atoms" not in script), *moves]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)], ids=["native", "torch"])
def test_gcmc_does_not_depend_on_the_zero_of_the_energy(run, dtype):
    first, second = (outcome(run, GCMC, zero, zero - 0.4, "--dtype", dtype) for zero in (0, -10))
    assert second == pytest.approx(first, abs=1e-6)
    assert 0 < first[3] < first[2] and 0 < first[5] < first[4]  # so that every decision counts


def test_nor_does_it_under_fix_external_with_or_without_full_energy(run, request):
    script = GCMC.replace("run 20", "run 5")
    expected = outcome(run, script, 0, -0.4)
    request.getfixturevalue("without_compiler")
    assert outcome(run, script.replace(" full_energy", ""), -10, -10.4) == pytest.approx(expected, abs=1e-6)


def test_a_molecule_is_deleted_whole_although_its_atoms_stay_in_each_others_lists(run, bond, request):
    assert abs(bond) > 3 * units.kB * 600
    expected = outcome(run, GAS, 0, bond - 0.75)
    assert 0 < expected[3] < expected[2] and 0 < expected[5] < expected[4]
    assert outcome(run, GAS, -10, bond - 20.75) == pytest.approx(expected, abs=1e-6)
    request.getfixturevalue("without_compiler")  # which hands the calculator only the atoms that are left
    assert outcome(run, GAS, -10, bond - 20.75) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("lone_energy", "keywords", "cause"),
    [(-10, "pressure 1e4", "no energy of its own"), (-2000, "", "out of the range")],
)
def test_gcmc_that_needs_lone_atoms_at_zero_is_refused_until_they_are(
    run, either_way, capsys, lone_energy, keywords, cause, dtype
):
    script = GCMC.replace("full_energy", keywords).replace("run 20", "run 3")
    words = "-var", "M", model_with_zero(lone_energy), "-var", "mu", str(lone_energy - 0.4), "--dtype", dtype
    assert run(script, *words) == 2
    said = capsys.readouterr().err
    assert cause in said and f"from {lone_energy}.0000 to zero" in said
    mended = script.replace("pair_style mlip", "pair_style mlip " + re.search("add `(.*?)`", said)[1])
    found = outcome(run, mended, lone_energy, -0.4, "--dtype", dtype)
    assert found == pytest.approx(outcome(run, script, 0, -0.4), abs=1e-6 if dtype == "float64" else 1e-4)


def test_a_pressure_of_molecules_needs_their_own_energy(run, bond, capsys):
    script = GAS.replace("mol dimer", "mol dimer pressure 300")
    for dtype in ("float32", "float64"):
        assert run(script, "-var", "M", model_with_zero(-10), "-var", "mu", "0", "--dtype", dtype) == 2
        assert "add `intra_energy E`" in capsys.readouterr().err
    first, second = (
        outcome(run, script.replace("pressure", f"intra_energy {2 * zero + bond} pressure"), zero, 0)
        for zero in (0, -10)
    )
    assert second == pytest.approx(first, abs=1e-6) and first[3] > 0


def test_widom_finds_a_lone_atoms_energy_in_an_empty_box(run, either_way):
    script = GAS.partition("molecule dimer")[0].replace("molecular", "atomic")
    script += "fix trial all widom 1 2 1 7 600\nrun 1\nprint $(f_trial[1]) file excess\n"
    assert run(script, "-var", "M", model_with_zero(-10)) == 0
    assert np.loadtxt("excess") == pytest.approx(-10)


def test_swaps_at_no_temperature_only_lower_the_energy(run, either_way):
    swaps = "fix mc all atom/swap 1 10 7 1e-6 ke no types 1 3\nrun 2\nprint $(f_mc[2]) file made\nunfix mc\n"
    assert run(SCRIPT + swaps + MEASURE) == 0
    before = MLIPCalculator("a model.safetensors", dtype="float64").get_potential_energy(alloy())
    assert 0 < np.loadtxt("made") < 20 and np.loadtxt("totals")[0] < before - 1e-6


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("run 0", "group gold type 1\nneigh_modify exclude group gold all\nrun 0"),
        ("run 0", "neigh_modify exclude type 1 1 exclude type 1 2 exclude type 3 1\nrun 0"),
        ("run 0", "group rest type 3\natom_modify first rest\nneigh_modify include rest\nrun 0"),
        (
            "run 0",
            "pair_style hybrid STYLE zero 3\npair_coeff * * mlip ${model} NULL Cu Cu\npair_coeff 1 * zero\nrun 0",
        ),
    ],
    ids=["group", "type", "include", "hybrid"],
)
@pytest.mark.parametrize("kind", ["native", "torch", "long range"])
def test_an_atom_that_is_in_no_list_counts_as_deleted(run, capsys, kind, old, new):
    model, style, options = "a model.safetensors", "mlip", {}
    rest = alloy()[alloy().numbers == 29]
    if kind == "native":
        tiny_model(Path(model), name="tesseral", layers=1)
    elif kind == "long range":
        model, style, options = LONG_RANGE, "mlip head b charge 1 spin 2", {"head": "b"}
        rest.info |= {"charge": 1, "spin": 2}
    script = SCRIPT.replace("a model.safetensors", str(model)).replace("Au H Cu", "Au Cu Cu")
    script = script.replace("mlip", style) + MEASURE.replace(old, new.replace("STYLE", style))
    status = run(script, "--dtype", "float32" if kind == "native" else "float64")
    if kind == "long range" and "exclude type" in new:
        assert status == 2 and "exclude group GROUP all" in capsys.readouterr().err
        return
    rest.calc = MLIPCalculator(model, dtype="float64", **options)
    (energy, *pressure), columns = np.loadtxt("totals"), np.loadtxt("atoms.dump", skiprows=9)
    tolerance, is_gold = 1e-4 if kind == "native" else 1e-9, columns[:, 1] == 1
    assert status == 0 and energy == pytest.approx(rest.get_potential_energy(), abs=tolerance)
    np.testing.assert_allclose(columns[~is_gold, 5:8], rest.get_forces(), atol=tolerance, rtol=0)
    np.testing.assert_allclose(-BAR * np.array(pressure), rest.get_stress(), atol=tolerance, rtol=0)
    assert not columns[is_gold, 8:].any()


@pytest.mark.parametrize("dtype", ["float32", "float64"], ids=["native", "torch"])
def test_an_atom_that_is_only_far_from_the_others_keeps_its_energy(run, dtype):
    script = GAS.partition("molecule dimer")[0] + (
        "create_atoms 1 single 0 0 0\ncreate_atoms 1 single 4.4 4.4 4.4\n"
        "group none empty\nneigh_modify exclude group none all\nrun 0\nprint $(pe) file energy\n"
    )
    assert run(script, "-var", "M", model_with_zero(-10), "--dtype", dtype) == 0
    assert np.loadtxt("energy") == pytest.approx(-20, abs=1e-5)


def test_the_last_atom_may_be_deleted_under_electrostatics(run, either_way):
    script = GAS.partition("molecule dimer")[0].replace("molecular", "atomic").replace("mlip", "mlip head a")
    script += "create_atoms 1 single 1 1 1\nfix mc all gcmc 1 10 0 1 7 6000 -200 0\nrun 2\n"
    assert run(script + COUNT, "-var", "M", str(LONG_RANGE)) == 0
    assert np.loadtxt("counts")[:2].tolist() == [0, 0]
