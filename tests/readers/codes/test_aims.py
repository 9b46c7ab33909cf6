"""The samples follow the manual: everything is in eV and Å, and the stress is positive in tension."""

import ase.io
import numpy as np
import pytest
from ase.stress import voigt_6_to_full_3x3_stress as full

from tests.data.samples import assert_same, crystals, molecules, read, refusal
from tests.readers.mishaps import check_damage, check_ways_of_saving, raw_frames, steps, write_files

CRYSTALS, MOLECULES = crystals(3), molecules(3)
CONVERGED = "  Self-consistency cycle converged.\n"
FAILED = "  * WARNING! SELF-CONSISTENCY CYCLE DID NOT CONVERGE\n"
END = "          Have a nice day.\n"


def vector(values):
    return "".join(f"{value:18.8f}" for value in values)


def header(atoms, settings="", charge=0, channels=1):
    text = "          Invoking FHI-aims ...\n"
    text += f"  | Number of atoms                   : {len(atoms):8}\n"
    text += f"  | Number of spin channels           : {channels:8}\n{settings}"
    text += f"  Charged system requested: Charge = {charge:14.6E}.\n" if charge else ""
    electrons = atoms.numbers.sum() - charge
    text += f"  The structure contains {len(atoms):8} atoms,  and a total of {electrons:14.3f} electrons.\n"
    text += "  Input geometry:\n"
    if atoms.pbc.any():
        text += "  | Unit cell:\n" + "".join(f"  |{vector(row)}\n" for row in atoms.cell)
    else:
        text += "  | No unit cell requested.\n"
    text += "  | Atomic structure:\n  |       Atom                x [A]            y [A]            z [A]\n"
    return text + "".join(f"  | {a.index + 1:4}: Species {a.symbol:8}{vector(a.position)}\n" for a in atoms) + "\n"


def scf(atoms, verdict=CONVERGED, shift=0.0):
    results = atoms.calc.results
    text = f"          Begin self-consistency loop: Re-initialization.\n{verdict}"
    if "stress" in results:
        text += "  |              Analytical stress tensor - Symmetrized               |\n"
        text += "  |                  Cartesian components [eV/A**3]                   |\n"
        text += "  |                x                y                z                |\n"
        text += "".join(f"  |  {x}{vector(row)}   |\n" for x, row in zip("xyz", full(results["stress"]), strict=True))
    energy = results["energy"] + shift
    text += "  Energy and forces in a compact form:\n"
    text += f"  | Total energy uncorrected      : {energy + 0.2:30.15E} eV\n"
    text += f"  | Total energy corrected        : {energy + 0.1:30.15E} eV  <-- do not rely on this value\n"
    text += f"  | Electronic free energy        : {energy:30.15E} eV\n"
    text += "  Total atomic forces (unitary forces cleaned) [eV/Ang]:\n"
    return (
        text + "".join(f"  | {atom:4}{vector(force)}\n" for atom, force in enumerate(results["forces"], 1)) + "  --\n"
    )


def structure(title, atoms):
    text = f"  {title}\n                         x [A]             y [A]             z [A]\n"
    text += "".join(f"  lattice_vector{vector(row)}\n" for row in atoms.cell if atoms.pbc.any())
    return text + "".join(f"            atom{vector(atom.position)}  {atom.symbol}\n" for atom in atoms) + "  --\n"


def relaxation(frames, verdicts=(CONVERGED,) * 3, **start):
    cycles = [scf(atoms, verdict) for atoms, verdict in zip(frames, verdicts, strict=False)]
    moves = ["", *(structure("Updated atomic structure:", atoms) for atoms in frames[1:])]
    text = header(frames[0], **start) + "".join(move + cycle for move, cycle in zip(moves, cycles, strict=True))
    return text + structure("Final atomic structure:", frames[-1]) + END


def dynamics(frames):
    title = "Atomic structure (and velocities) as used in the preceding time step:"
    return header(frames[0]) + "".join(scf(atoms) + structure(title, atoms) for atoms in frames) + END


def saved(folder, text):
    return write_files(folder, {"job.1234": text}) / "job.1234"


@pytest.mark.parametrize("frames", [CRYSTALS, MOLECULES])
@pytest.mark.parametrize("run", [relaxation, dynamics])
def test_each_structure_gets_its_own_free_energy_forces_and_stress(tmp_path, run, frames):
    assert_same(read(saved(tmp_path, run(frames))), frames)


@pytest.mark.filterwarnings("ignore")  # ASE's own
def test_ase_reads_the_same_from_its_own_samples():
    for name in ("relax.out", "md.out", "socket.out"):
        path = f"{ase.__path__[0]}/test/testdata/aims/{name}"
        for frame, atoms in zip(raw_frames(path), ase.io.read(path, ":", format="aims-output"), strict=True):
            assert frame.info["energy"] == atoms.calc.results["free_energy"]
            np.testing.assert_allclose(frame.positions, atoms.positions, atol=1e-8)
            np.testing.assert_allclose(frame.arrays["forces"], atoms.calc.results["forces"])
            np.testing.assert_allclose(frame.info.get("stress", 0), atoms.calc.results.get("stress", 0))


def test_the_results_before_the_mixer_starts_over_are_no_frame(tmp_path):
    atoms = CRYSTALS[0]
    assert_same(read(saved(tmp_path, header(atoms) + scf(atoms, "", shift=1.0) + scf(atoms) + END)), [atoms])


def test_an_unconverged_step_is_left_out_unless_it_is_kept(tmp_path):
    path = saved(tmp_path, relaxation(CRYSTALS, (CONVERGED, FAILED, CONVERGED)))
    assert_same(read(path), CRYSTALS[::2])
    assert_same(read(path, keep_unconverged=True), CRYSTALS)


def test_a_run_that_gave_up_says_so(tmp_path):
    text = header(CRYSTALS[0]) + "  Begin self-consistency loop: Initialization.\n" + FAILED
    (step,) = steps(saved(tmp_path, text))
    assert "sc_iter_limit" in step.reason


def test_runs_that_share_a_file_are_all_read(tmp_path):
    stopped = header(CRYSTALS[0]) + "  Begin self-consistency loop: Initialization.\n"
    assert_same(read(saved(tmp_path, stopped + relaxation(CRYSTALS) + dynamics(MOLECULES))), CRYSTALS + MOLECULES)


def test_a_molecule_has_its_charge_and_spin_and_a_crystal_no_moment(tmp_path):
    def state(atoms, unpaired, **start):
        verdict = f"  | N = N_up - N_down : {unpaired:8.5f}\n{CONVERGED}"
        (frame,) = raw_frames(saved(tmp_path, relaxation([atoms], [verdict], channels=2, **start)))
        return frame.info.get("charge"), frame.info.get("spin")

    assert state(MOLECULES[0], 1, charge=-1) == (-1, 2)
    assert state(MOLECULES[0], 2) == (0, 3)
    assert state(MOLECULES[0], 1.4) == (0, None)
    assert state(CRYSTALS[0], 2) == (None, None)


def test_constraints_mark_atoms_as_fixed(tmp_path):
    settings = "  Found relaxation constraint for atom      1: All coordinates fixed.\n"
    settings += "  Found relaxation constraint for atom      3: z coordinate fixed.\n"
    frame = raw_frames(saved(tmp_path, relaxation(CRYSTALS, settings=settings)))[-1]
    assert frame.arrays["move_mask"].tolist() == [[0, 0, 0], [1, 1, 1], [1, 1, 0], [1, 1, 1]]


def test_species_are_read_as_elements_only_if_the_electrons_agree(tmp_path):
    text = relaxation(CRYSTALS[:1])
    assert_same(read(saved(tmp_path, text.replace("Species Cu ", "Species Cu_up "))), CRYSTALS[:1])
    (step,) = steps(saved(tmp_path, text.replace("Species Au", "Species Ag")))
    assert "empty sites" in step.reason


@pytest.mark.parametrize("mark", ["Self-consistency cycle", "Electronic free", "Total atomic forces", "  |    4"])
def test_a_file_cut_short(tmp_path, mark):
    text = relaxation(CRYSTALS)
    path = saved(tmp_path, text[: text.rindex(mark) + 12])
    assert "truncated" in refusal(path)
    assert_same(read(path, skip_invalid=True), CRYSTALS[:2])


def test_other_ways_of_saving(tmp_path):
    check_ways_of_saving(tmp_path, {"aims.out": relaxation(CRYSTALS)})


@pytest.mark.parametrize("text", [relaxation(CRYSTALS), dynamics(MOLECULES)], ids=["relaxation", "dynamics"])
def test_damage(tmp_path, text):
    check_damage(tmp_path, {"aims.out": text}, examples=50)
