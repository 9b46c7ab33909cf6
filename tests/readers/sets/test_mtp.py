"""Test MLIP's .cfg, whose PlusStress is in eV, and positive under compression."""

import numpy as np
import pytest
from ase import Atoms

from mlip.readers.discovery.files import find_sources
from tests.data.samples import assert_same, labelled, load, read, refusal, warnings_of
from tests.readers.mishaps import check_damage, check_ways_of_saving, raw_frames, steps, write_files

NAMES = {"element_names": ["O", "Si"]}
CELL = [[4, 0, 0], [1, 5, 0], [0, 0, 5]]  # of 100 Å³
FORCES = [[0.1, 0.2, -0.3], [-0.1, -0.2, 0.3]]
SUPERCELL = " Supercell\n   4.0 0.0 0.0\n   1.0 5.0 0.0\n   0.0 0.0 5.0\n"
CRYSTAL = f"""BEGIN_CFG
 Size
    2
{SUPERCELL} AtomData:  id type  cartes_x  cartes_y  cartes_z  fx  fy  fz
    1  1  0.0  0.0  0.0   0.1  0.2 -0.3
    2  0  2.5  2.5  1.0  -0.1 -0.2  0.3
 Energy
    -10.5
 PlusStress:  xx  yy  zz  yz  xz  xy
    1.0  2.0  3.0  4.0  5.0  6.0
 Feature   EFS_by\tVASP
END_CFG

"""
DIRECT = CRYSTAL.replace("cartes", "direct").replace("2.5  2.5  1.0", "0.5  0.5  0.2")
REORDERED = CRYSTAL.replace("yz  xz  xy", "xy  yz  xz").replace("4.0  5.0  6.0", "6.0  4.0  5.0")


def cfg(folder, text):
    return write_files(folder, {"a.cfg": text})


@pytest.mark.parametrize("text", [CRYSTAL, DIRECT, REORDERED, CRYSTAL.lower(), CRYSTAL.replace(" Size\n    2\n", "")])
def test_plus_stress_is_the_virial(tmp_path, text):
    atoms = Atoms("SiO", [[0, 0, 0], [2.5, 2.5, 1]], cell=CELL, pbc=True)
    expected = labelled(atoms, energy=-10.5, forces=FORCES, stress=-np.arange(1, 7) / 100)
    assert_same(read(cfg(tmp_path, text), **NAMES), [expected])


@pytest.mark.parametrize("vectors", [0, 1, 2])
def test_a_cell_is_periodic_along_the_vectors_that_it_has(tmp_path, vectors):
    fewer = "".join(SUPERCELL.splitlines(keepends=True)[: vectors + 1]) if vectors else ""
    (frame,) = raw_frames(cfg(tmp_path, CRYSTAL.replace(SUPERCELL, fewer)), **NAMES)
    assert frame.pbc.tolist() == [axis < vectors for axis in range(3)] and frame.info["EFS_by"] == "VASP"


def test_the_elements_must_be_named(tmp_path):
    (step,) = steps(cfg(tmp_path, CRYSTAL))
    assert "data.element_names=" in step.reason
    assert "names no element for type 1" in refusal(tmp_path, element_names=["O"])


def test_the_older_stress_is_left_out_with_a_warning(tmp_path):
    dataset = load(cfg(tmp_path, CRYSTAL.replace("PlusStress", "Stress")), **NAMES)
    assert dataset.frames.labels == ["energy", "forces"]
    assert any(
        text.startswith("a.cfg: the stress is not used") and "PlusStress" in text for text in warnings_of(dataset)
    )


def test_other_cfg_files_are_not_taken_for_it(tmp_path):
    write_files(cfg(tmp_path, CRYSTAL), {"setup.cfg": "[metadata]\nname = a\n", "eye.cfg": "Number of particles = 2\n"})
    assert [source.name for source in find_sources(str(tmp_path))[0]] == ["a.cfg"]


@pytest.mark.parametrize("lost", [4, 10, 36, 150, len(CRYSTAL) - 4])
def test_a_file_cut_short(tmp_path, lost):
    assert "a.cfg frame 1: the output is truncated" in refusal(cfg(tmp_path, (CRYSTAL * 2)[:-lost]), **NAMES)
    assert len(read(tmp_path, skip_invalid=True, **NAMES)) == 1


def test_ways_of_saving(tmp_path):
    check_ways_of_saving(tmp_path, {"a.cfg": CRYSTAL + DIRECT}, **NAMES)


def test_damage(tmp_path):
    """The coordinates are direct, since otherwise a cell that has lost a vector is a sound slab's."""
    text = DIRECT.replace(" Feature   EFS_by\tVASP\n", "")
    check_damage(tmp_path, {"a.cfg": text + text.replace("-10.5", "-10.6")}, **NAMES)
