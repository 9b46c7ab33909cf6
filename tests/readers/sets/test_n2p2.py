"""Test n2p2's input.data, with constants apart from the reader's."""

import numpy as np
import pytest
from ase import Atoms

from mlip.readers.discovery.files import find_sources
from tests.data.samples import assert_same, labelled, read, refusal
from tests.readers.mishaps import check_damage, check_ways_of_saving, raw_frames, write_files

HARTREE, BOHR = 27.211386, 0.5291772
CELL = np.array([[8, 0, 0], [1, 9, 0], [0, 2, 10]])
POSITIONS, FORCES = np.array([[0.1, 0.2, 0.3], [2, 1, 3]]), np.array([[0.01, 0.02, -0.03], [-0.01, -0.02, 0.03]])
LATTICE = "lattice 8.0 0.0 0.0\nlattice 1.0 9.0 0.0\nlattice 0.0 2.0 10.0\n"
ATOMS = "atom 0.1 0.2 0.3 Cd 0.0 0.0 0.01 0.02 -0.03\natom 2.0 1.0 3.0 S 0.0 0.0 -1e-2 -0.02 0.03\n"
CRYSTAL = f"begin set=train\ncomment begin of a run\n{LATTICE}{ATOMS}energy -1.5\ncharge 0.0\nend\n"
MOLECULE = f"begin\nenergy -1.25\n{ATOMS}end\n"


def data(folder, text):
    return write_files(folder, {"input.data": text})


@pytest.mark.parametrize(
    ("keys", "energy", "length"), [({}, HARTREE, BOHR), ({"energy_unit": "eV", "length_unit": "Angstrom"}, 1, 1)]
)
def test_hartree_and_bohr_unless_the_settings_say_otherwise(tmp_path, keys, energy, length):
    forces = FORCES * energy / length
    crystal = labelled(
        Atoms("CdS", POSITIONS * length, cell=CELL * length, pbc=True), energy=-1.5 * energy, forces=forces
    )
    molecule = labelled(Atoms("CdS", POSITIONS * length), energy=-1.25 * energy, forces=forces)
    assert_same(read(write_files(tmp_path, {"structures.txt": CRYSTAL + MOLECULE}), **keys), [crystal, molecule], 1e-5)


def test_the_set_of_a_frame_reaches_the_cache(tmp_path):
    frames = read(data(tmp_path, CRYSTAL + CRYSTAL.replace("set=train", "SET=Test") + MOLECULE))
    assert [frames.atoms(index).info.get("set") for index in range(3)] == ["train", "test", None]


def test_zeros_are_placeholders(tmp_path):
    unknown = CRYSTAL.replace("0.01 0.02 -0.03", "0 0 0").replace("-1e-2 -0.02 0.03", "0 0 0")
    texts = [
        CRYSTAL,
        CRYSTAL.replace("Cd 0.0", "Cd 0.4"),
        unknown,
        unknown.replace(LATTICE, ""),
        unknown.replace("-1.5", "0"),
    ]
    frames = raw_frames(data(tmp_path, "".join(texts)))
    assert [sorted(frame.arrays) for frame in frames] == [["forces"], ["charges", "forces"], ["forces"], [], []]
    assert frames[0].info == {"set": "train", "comment": "begin of a run", "energy": -1.5, "charge": 0}
    assert "energy" not in frames[4].info


def test_runners_named_columns(tmp_path):
    text = "# RuNNer 2\nbegin position(3) element forces(3) charges\natom 0 0 0 H 1 2 3 0.5\nvolume 3.0\nenergy -1\nend"
    (frame,) = raw_frames(data(tmp_path, text))
    assert (frame.arrays["forces"].tolist(), frame.arrays["charges"].tolist()) == ([[1, 2, 3]], [[0.5]])


def test_a_lammps_structure_of_that_name_is_passed_over(tmp_path):
    write_files(tmp_path, {"a/input.data": "LAMMPS data file\n\n2 atoms\n1 atom types\n", "b/input.data": CRYSTAL})
    sources, passed_over = find_sources(str(tmp_path))
    assert [source.name for source in sources] == ["b/input.data"] and not passed_over["a/input.data"].may_be_frames


@pytest.mark.parametrize("lost", [2, 4, 12, len(MOLECULE) - 3])
def test_a_file_cut_short(tmp_path, lost):
    assert "input.data frame 1: the output is truncated" in refusal(data(tmp_path, (CRYSTAL + MOLECULE)[:-lost]))
    assert len(read(tmp_path, skip_invalid=True)) == 1


def test_ways_of_saving(tmp_path):
    check_ways_of_saving(tmp_path, {"input.data": CRYSTAL + MOLECULE})
    upper, lower = raw_frames(data(tmp_path / "case", MOLECULE.upper() + MOLECULE.lower()))
    assert upper.numbers.tolist() == lower.numbers.tolist() == [48, 16] and upper.info == lower.info


def test_damage(tmp_path):
    """Each frame has one atom, since the format has no count by which to miss one of several."""
    frame = f"begin\n{LATTICE}{ATOMS.splitlines()[0]}\nenergy -1.5\ncharge 0.0\nend\n"
    check_damage(tmp_path, {"input.data": frame + frame.replace("-1.5", "-1.6").replace("0.3", "0.4")})
