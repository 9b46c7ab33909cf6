import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from ase.build import bulk

from mlip import MLIPCalculator
from mlip.config.schema import OFF
from mlip.core.conditions import Conditions, State
from mlip.models.file.model_file import read_model
from tests.devices.rounding import Emulation, defaults_restored
from tests.inference.libraries import copy_of_cache
from tests.integrations.lammps_runs import BAR, MEASURE, SCRIPT, assert_matches_ase, needs_lammps
from tests.integrations.tiny import alloy, tiny_model


@needs_lammps
def test_energy_forces_and_stress_match_ase_in_a_triclinic_cell_with_swapped_types(run, either_way):
    assert run(SCRIPT + MEASURE) == 0
    atoms = assert_matches_ase()
    assert list(atoms.symbols) == list(alloy().symbols)
    np.testing.assert_allclose(atoms.cell, alloy().cell, atol=1e-10)


@needs_lammps
@pytest.mark.parametrize("boundary", ["p p s", "s s s"])
def test_open_boundaries(run, either_way, boundary):
    assert run(SCRIPT + f"change_box all boundary {boundary}\n" + MEASURE) == 0
    assert assert_matches_ase().pbc.tolist() == [side == "p" for side in boundary.split()]


@needs_lammps
def test_npt_in_a_loop_conserves_its_energy_and_still_matches_ase(run, either_way):
    dynamics = """\
atom_modify sort 5 2.0
velocity all create ${T} 1
fix 1 all npt temp ${T} ${T} 0.1 tri 0 0 0.5
thermo_style custom step pe econserve
variable i loop 4
label again
run 10
print "$(pe) $(econserve)" append energies
next i
jump SELF again
unfix 1
"""
    assert run(SCRIPT + dynamics + MEASURE, "-var", "T", "300") == 0
    potential, conserved = np.loadtxt("energies").T
    assert len(potential) == 4
    assert np.ptp(conserved) < 0.01 * np.ptp(potential)
    assert np.abs(assert_matches_ase().cell - alloy().cell).max() > 1e-3


@needs_lammps
def test_minimize_lowers_the_energy(run, either_way):
    assert run(SCRIPT + "minimize 0 0 5 20\n" + MEASURE) == 0
    atoms = assert_matches_ase()
    assert atoms.get_potential_energy() < atoms.calc.get_potential_energy(alloy()) - 1e-4


@needs_lammps
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("units metal", "units si", "use `units metal`"),
        ("Au H Cu", "Au Cu", "each of the 3 atom type(s)"),
        ("Au H Cu", "Au Hx Cu", "a chemical symbol"),
        ("Au H Cu", "Au Si Cu", "has Si, which the model does not know"),
        ("${model}", "absent", "absent does not exist"),
        ("${model}", "${unset}", "unset"),
        ("run 0", "rnu 0", "Unknown command: rnu"),
    ],
)
def test_mistakes_get_exit_2(run, either_way, capsys, old, new, message):
    assert run((SCRIPT + MEASURE).replace(old, new)) == 2
    assert message in capsys.readouterr().err


@needs_lammps
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("pair_style mlip", "pair_style eam", "`pair_style mlip`"),
        ("read_data alloy.data", "", "after read_data or create_box"),
        ("pair_style mlip", "fix hold all setforce 0 0 0\npair_style mlip", "move it below pair_coeff"),
        ("run 0", "run_style respa 2 2\nrun 0", "use `run_style verlet`"),
        ("run 0", "include blind\nrun 0", "use the real pair style"),
        ("run 0", "neigh_modify delay 0 &\n exclude type 1 3\nrun 0", "`neigh_modify delay 0   exclude type`"),
        ("run 0", "if 1 then 'neigh_modify include gold'\nrun 0", "`neigh_modify include gold"),
        ("pair_style mlip", "variable name string blind\ninclude ${name}\npair_style mlip", "group/group"),
        ("run 0", "compute J all heat/flux ke each stresses\nrun 0", "`compute J all heat/flux` would not see"),
        ("run 0", "compute C all born/matrix numdiff 1e-6 virial\nrun 0", "born/matrix"),
        ("run 0", "fix F all numdiff 1 1e-4\nrun 0", "numdiff"),
        ("all pe/atom", "all pe/atom pair", "add the keyword fix"),
        ("step pe", "step epair", "part of `pe`"),
        ("run 0", "pair_style soft 2.0\ninclude coefficients\nrun 0", "would be added to the model"),
    ],
)
def test_fix_external_refuses_what_it_cannot_do(run, without_compiler, capsys, old, new, message):
    Path("blind").write_text("compute pairs all group/group all\n")
    Path("coefficients").write_text("pair_coeff * * 1.0\n")
    assert run((SCRIPT + MEASURE).replace(old, new)) == 2
    assert message in capsys.readouterr().err


@needs_lammps
def test_fix_external_runs_what_only_resembles_those_and_their_mends(run, without_compiler):
    harmless = 'neigh_modify exclude none  # not: exclude type 1 3\nprint "epair is 0"\ncompute g all rdf 10\n'
    assert run(SCRIPT + harmless + MEASURE.replace("all pe/atom", "all pe/atom pair fix")) == 0
    assert_matches_ase()


@needs_lammps
def test_restart_and_data_files_need_the_style_again_and_plain_lammps_does_not_run_on(run, either_way, capsys):
    assert run(SCRIPT + "write_restart saved\nwrite_data saved.data\n") == 0
    named = SCRIPT[SCRIPT.index("variable model") :] + MEASURE
    for start in ("read_restart saved\n", "units metal\nread_data saved.data\n"):
        assert run(start + named) == 0
        assert_matches_ase()
    assert run("read_restart saved\nrun 0\n") == 2
    assert "after read_restart, add `pair_style mlip`" in capsys.readouterr().err
    lmp = Path(sys.executable).with_name("lmp")
    plain = subprocess.run([lmp, "-in", "in.test"], capture_output=True, text=True, timeout=60)
    assert plain.returncode and re.search("Must re-specify .* pair style|All pair coeffs are not set", plain.stdout)


@needs_lammps
def test_masses_that_contradict_pair_coeff_are_refused(run, either_way, capsys):
    swapped, model = (Path(__file__).parent / "scripts/swapped.in").read_text(), ["-var", "M", "a model.safetensors"]
    assert run(swapped, *model) == 2
    assert "type 1 Au, but its mass of 63.546 is that of Cu; list the elements in the order" in capsys.readouterr().err
    assert run(swapped.replace("Au Cu", "Cu Au") + "print $(pe) file energy\n", *model) == 0
    atoms = bulk("Cu", a=3.75, cubic=True)
    atoms.symbols[0] = "Au"
    energy = MLIPCalculator("a model.safetensors", dtype="float64").get_potential_energy(atoms)
    assert np.loadtxt("energy") == pytest.approx(8 * energy, abs=1e-8)


@needs_lammps
@pytest.mark.parametrize(
    ("symbols", "masses", "status"),
    [
        ("H C N", "2.014 13.003 15.0", 0),
        ("H C N", "1.008 14.003 14.007", 0),  # ¹⁴C
        ("H C N", "1 1 1", 0),
        ("H C N", "12 12 12", 0),
        ("H C N", "1.008 14 12", 2),
        ("H C N", "12.01 14.01 1.01", 2),
        ("Co Ni H", "58.69 58.93 1", 2),
        ("Co Ni H", "58.933 58.933 58.933", 2),
    ],
)
def test_isotopes_and_made_up_masses_run(run, symbols, masses, status):
    tiny_model(Path("a model.safetensors"), elements=(1, 6, 7, 27, 28), name="tesseral")
    lines = "".join(f"mass {kind} {mass}\n" for kind, mass in enumerate(masses.split(), 1))
    for dtype in ("float32", "float64"):  # which are checked in C++ and in Python
        assert run(SCRIPT.replace("Au H Cu", symbols) + lines + "run 0\n", "--dtype", dtype) == status


@needs_lammps
def test_a_lammps_that_is_too_old_is_named_as_the_cause(run, monkeypatch, capsys):
    monkeypatch.setattr("lammps.lammps.version", lambda _: 20240829)
    assert run(SCRIPT) == 2
    assert "LAMMPS 20240829 is too old: mlip needs 2025.7.22 or newer" in capsys.readouterr().err


@needs_lammps
def test_forces_that_are_not_finite_end_the_run_at_once(run, either_way, capsys):
    overlap = "set atom 1 x 1 y 1 z 1\nset atom 2 x 1 y 1 z 1\nfix 1 all nve\nrun 100000000\nrun 100000000\n"
    assert run(SCRIPT + overlap) == 1
    assert "the forces at step 0 are not finite" in capsys.readouterr().err


@needs_lammps
def test_ranks_that_lammps_does_not_see_are_refused(run, monkeypatch, capsys):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setenv("PMI_RANK", "0")
    monkeypatch.setenv("MPI_LOCALNRANKS", "2")
    assert run(SCRIPT) == 2
    assert "started 2 processes, and LAMMPS sees 1" in capsys.readouterr().err


def test_without_lammps_the_message_says_how_to_install_it(run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lammps", None)
    assert run(SCRIPT) == 2
    assert 'pip install "lammps[mpi]"' in capsys.readouterr().err


@needs_lammps
def test_a_model_that_runs_out_of_memory_ends_the_run(run, either_way, monkeypatch, capsys):
    def forward(*_):
        raise MemoryError

    monkeypatch.setattr("mlip.models.potential.Potential.forward", forward)
    assert run(SCRIPT + "run 100000000\n") == 1
    assert "ran out of memory on a structure of 8 atoms" in capsys.readouterr().err


@needs_lammps
def test_the_style_takes_a_head_a_charge_and_a_spin(run, either_way, capsys):
    model = Path(__file__).parents[1] / "fixtures/format-3/tesseral.safetensors"  # it has electrostatics too
    script = SCRIPT.replace('"a model.safetensors"', f'"{model}"').replace("Au H Cu", "Au Cu Cu") + MEASURE
    style = "variable q equal 1\npair_style mlip spin 2 head b &\n  charge ${q}  # a cation"
    assert run(script.replace("pair_style mlip", style)) == 0
    atoms = alloy()
    atoms.info |= {"charge": 1, "spin": 2}
    atoms.calc = MLIPCalculator(model, dtype="float64", head="b")
    energy, *pressure = np.loadtxt("totals")
    assert energy == pytest.approx(atoms.get_potential_energy(), abs=1e-9)
    np.testing.assert_allclose(-BAR * np.array(pressure), atoms.get_stress(), atol=1e-9, rtol=0)
    np.testing.assert_allclose(np.loadtxt("atoms.dump", skiprows=9)[:, 5:8], atoms.get_forces(), atol=1e-9, rtol=0)

    for words, message in {
        "": "the heads a, b; choose one with `pair_style mlip head NAME`",
        "head a charge 5": "has seen the states",
        "head a charge": "must be `pair_style mlip [head NAME] [charge Q] [spin M] [origin atoms]`",
        "head a colour red": "must be `pair_style mlip [head",
        "head a spin nan": "must be `pair_style mlip [head",
    }.items():
        assert run(script.replace("pair_style mlip", f"pair_style mlip {words}")) == 2
        assert message in capsys.readouterr().err


@needs_lammps
@pytest.mark.parametrize("settings", [{}, {"charge_key": OFF, "spin_key": OFF}])
def test_a_model_of_one_state_refuses_any_other(run, either_way, capsys, settings):
    file = read_model("a model.safetensors")
    spec = dataclasses.replace(file.spec, conditions=Conditions(states=(State(),)))
    dataclasses.replace(file, spec=spec, provenance={"data": settings}).save(Path("a model.safetensors"))
    for words in ("charge 1", "spin 3"):
        assert run(SCRIPT.replace("mlip", f"mlip {words}") + MEASURE) == 2
        assert "has only seen the states" in capsys.readouterr().err
    assert run(SCRIPT.replace("mlip", "mlip charge 0 spin 1") + MEASURE) == 0
    assert_matches_ase()


@needs_lammps
def test_a_model_that_gives_no_finite_energy_ends_the_run(run, either_way, monkeypatch, capsys):
    monkeypatch.setattr(
        "mlip.models.terms.references.ReferenceEnergies.__call__", lambda *_: {"energies": torch.tensor(np.inf)}
    )
    assert run(SCRIPT + "run 100000000\n") == 1
    assert "at step 0 are not finite" in capsys.readouterr().err


@needs_lammps
@defaults_restored()
def test_tf32_changes_no_result(run, either_way):
    dumps = []
    for level in ("highest", "high"):
        torch.set_float32_matmul_precision(level)
        with Emulation():
            assert run(SCRIPT + MEASURE, "--dtype", "float32") == 0
        dumps.append(Path("atoms.dump").read_text())
    assert dumps[0] == dumps[1]


@needs_lammps
def test_a_pair_style_that_is_built_is_used_without_a_compiler_unless_it_is_damaged(run, tmp_path, monkeypatch, caplog):
    assert run(SCRIPT) == 0
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert run(SCRIPT + MEASURE) == 0 and "fix external" not in caplog.text
    assert_matches_ase()
    copy_of_cache(monkeypatch, tmp_path, lambda content: content[: len(content) // 2])
    assert run(SCRIPT + MEASURE) == 0 and "fix external" in caplog.text
