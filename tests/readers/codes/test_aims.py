"""The samples follow the manual: everything is in eV and Å, and the stress is positive in tension."""

import ase.io
import numpy as np
import pytest

from tests.data.samples import assert_same, crystals, molecules, read, refusal
from tests.readers.mishaps import check_damage, check_ways_of_saving, raw_frames, steps, write_files
from tests.readers.writers.aims import CONVERGED, END, dynamics, header, relaxation, scf

CRYSTALS, MOLECULES = crystals(3), molecules(3)
FAILED = "  * WARNING! SELF-CONSISTENCY CYCLE DID NOT CONVERGE\n"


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
