"""The tilted dump has the numbers that LAMMPS 2025.7.22 wrote."""

import numpy as np
import pytest

from tests.data.samples import read
from tests.paths import CASES
from tests.readers.mishaps import check_ways_of_saving, raw_frames, steps, write_files

CASE = CASES / "lammps_dump"
DUMP = (CASE / "md.lammpstrj").read_text()
CELL, POSITIONS = [[6, 0, 0], [-1, 7, 0], [2, -1.5, 8]], [[1, 1, 1], [3, 2.5, 4]]  # from the corner (-1, 2, 3)
TILTED = "ITEM: UNITS\nmetal\nITEM: TIME\n0\nITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n2\n"
TILTED += "ITEM: BOX BOUNDS xy xz yz pp pp ff\n-2.0 7.0 -1.0\n0.5 9.0 2.0\n3.0 11.0 -1.5\n"
TILTED += "ITEM: ATOMS id type element x y z xs ys zs\n"
TILTED += "1 1 C 0 3 4 0.153274 0.169643 0.125\n2 2 C 2 4.5 7 0.410714 0.464286 0.5\n"


def test_a_dump_is_a_pool_in_the_order_of_its_ids():
    frames = read(CASE)
    assert (len(frames), frames.labels) == (3, [])
    assert frames.atoms(2).get_chemical_symbols() == ["Au", "Cu", "Cu", "Cu"]
    np.testing.assert_allclose(frames.atoms(2).positions[:2], [[-0.0556, -0.1171, -0.1335], [0.0525, 1.9351, 1.8509]])


@pytest.mark.parametrize("columns", ["x y z xs ys zs", "vx vy vz xs ys zs", "xu yu zu fx fy fz"])
def test_a_tilted_box_and_types_with_no_names(tmp_path, columns):
    write_files(tmp_path, {"dump.md": TILTED.replace("x y z xs ys zs", columns)})
    assert "data.element_names" in steps(tmp_path)[0].reason  # LAMMPS has called both C
    (frame,) = raw_frames(tmp_path, element_names=["Si", "O"])
    assert (frame.numbers.tolist(), frame.pbc.tolist(), frame.arrays) == ([14, 8], [True, True, False], {})
    np.testing.assert_allclose(frame.cell, CELL)
    np.testing.assert_allclose(frame.positions, POSITIONS, atol=1e-4)


def test_other_units_give_no_frames(tmp_path):
    assert not raw_frames(write_files(tmp_path, {"dump": f"ITEM: UNITS\nlj\n{DUMP}"}))


def test_a_dump_that_is_still_being_written_gives_its_whole_frames(tmp_path):
    assert len(read(write_files(tmp_path, {"dump": DUMP[:-3]}))) == 2


def test_other_ways_of_saving(tmp_path):
    check_ways_of_saving(tmp_path, {"md.lammpstrj": DUMP})
