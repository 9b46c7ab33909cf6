"""Each sample is written here in its format's own units, signs and order, with constants apart from the reader's."""

import gzip
import pickle
import sqlite3

import ase.db
import ase.io
import numpy as np
import pytest
from ase.constraints import FixAtoms

from mlip.integrations.calculator import MLIPCalculator
from tests.data.samples import assert_same, crystals, labelled, load, molecules, read, refusal, rekeyed, write
from tests.readers.writers.deepmd import write_deepmd

KBAR, RYDBERG, BOHR, KCAL = 1 / 1602.1766, 13.605692, 0.5291772, 0.0433641039
FRAMES = crystals(3)


@pytest.mark.parametrize("name", ["a.traj", "a.db", "a.aselmdb"])
@pytest.mark.parametrize("compressed", [False, True])
def test_ases_own_files_give_raw_forces(tmp_path, name, compressed):
    if name == "a.aselmdb":
        pytest.importorskip("ase_db_backends")
    frames = crystals(2) + molecules(1)
    frames[0].set_constraint(FixAtoms([0]))
    frames[0] = labelled(frames[0], **frames[0].calc.results)
    if name == "a.traj":
        ase.io.write(tmp_path / name, frames)
    else:
        with ase.db.connect(tmp_path / name) as database:
            for atoms in frames:
                database.write(atoms)
    path = tmp_path / ("b=1@2 ?" + name + ".gz" * compressed)
    path.write_bytes((gzip.compress if compressed else bytes)((tmp_path / name).read_bytes()))
    assert_same(read(path), frames, 1e-12)


def test_a_database_is_read_past_its_first_page_with_labels_among_its_keys(tmp_path):
    frames = molecules(510, name="H2O")
    with ase.db.connect(tmp_path / "a.db") as database:
        for atoms in frames:
            energy, forces = atoms.calc.results.values()
            database.write(atoms.copy(), REF_energy=energy, config_type="gas", data={"REF_forces": forces})
    ase.db.connect(tmp_path / "a.db").delete([2])
    found = read(tmp_path)
    assert_same(found.select([0, 1, 508]), [frames[0], frames[2], frames[509]])
    assert (len(found), found.config_type(0)) == (509, "gas")


def test_an_info_energy_that_contradicts_the_calculator_is_refused(tmp_path):
    frames = crystals(1)
    frames[0].info["energy"] = 1.0
    ase.io.write(tmp_path / "a.traj", frames)
    assert "data.energy_key=info_energy" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["md.traj", "md.db"])
def test_the_results_of_mlips_own_calculator_are_labels_only_with_no_other_data(tmp_path, caplog, name):
    predicted = crystals(2, seed=1)
    for atoms in predicted:
        atoms.calc.name = MLIPCalculator.__new__(MLIPCalculator).name
    ase.io.write(tmp_path / name, predicted)
    assert_same(read(tmp_path), predicted)
    predicted[0].info["REF_energy"] = -14.0  # of the frame that the dynamics began with
    (tmp_path / name).unlink()
    ase.io.write(tmp_path / name, [*predicted, FRAMES[0]])
    write(tmp_path / "dft.xyz", FRAMES[1:])
    frames = load(tmp_path).frames
    assert_same(frames, [*FRAMES[1:], *(atoms.copy() for atoms in predicted), FRAMES[0]])
    assert "mlip's own calculator" in caplog.text


def test_a_truncated_trajectory_is_refused(tmp_path):
    ase.io.write(tmp_path / "a.traj", rekeyed(FRAMES, energy="energy"))
    (tmp_path / "a.traj").write_bytes((tmp_path / "a.traj").read_bytes()[:-40])
    assert refusal(tmp_path).startswith("a.traj frame ")


def test_a_foreign_database_is_refused_and_left_alone(tmp_path):
    connection = sqlite3.connect(tmp_path / "a.db")
    connection.execute("CREATE TABLE jobs (id)")
    connection.close()
    before = (tmp_path / "a.db").read_bytes()
    assert "not an ASE database" in refusal(tmp_path)
    assert (tmp_path / "a.db").read_bytes() == before


def md17_arrays(frames, names="z R E F", unit=KCAL):
    energies, forces = (np.array([atoms.calc.results[key] for atoms in frames]) / unit for key in ("energy", "forces"))
    positions = np.array([atoms.positions for atoms in frames])
    values = frames[0].numbers.astype(np.uint8), positions, energies[:, None] if "E" in names else energies, forces
    return dict(zip(names.split(), values, strict=True))


def test_md17_is_in_kcal_per_mole_unless_it_or_the_user_says_otherwise(tmp_path):
    frames = molecules(3, offset=-30)
    revised = md17_arrays(frames, "nuclear_charges coords energies forces")
    np.savez(tmp_path / "md17.npz", **md17_arrays(frames), name=np.array("methanol"))
    np.savez_compressed(tmp_path / "rmd17.npz", **revised, old_energies=np.zeros(3), old_forces=-revised["forces"])
    np.savez(tmp_path / "fortran.npz", **{key: np.asfortranarray(value) for key, value in revised.items()})
    np.savez(tmp_path / "ev.npz", **md17_arrays(frames, unit=1), e_unit=b"eV", r_unit="Ang")
    for path in tmp_path.iterdir():
        assert_same(read(path), frames)
    np.savez(tmp_path / "odd.npz", **md17_arrays(frames, unit=1), e_unit="electronvolts")
    assert "set data.energy_unit" in refusal(tmp_path / "odd.npz")
    assert_same(read(tmp_path / "odd.npz", energy_unit="eV"), frames)


@pytest.mark.parametrize(
    ("change", "message"), [({"E": np.zeros(2)}, "frame 2"), ({"lattice": np.eye(3)}, "lattice in an .npz")]
)
def test_an_inconsistent_archive_is_refused(tmp_path, change, message):
    np.savez(tmp_path / "a.npz", **md17_arrays(molecules(3)) | change)
    assert message in refusal(tmp_path)


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("name", ["a.npz", "a.traj"])
def test_nothing_is_unpickled(tmp_path, name):
    marker = Marker(tmp_path / "unpickled")
    if name == "a.npz":
        np.savez(tmp_path / name, **md17_arrays(molecules(1)) | {"E": np.array([marker])})
    else:
        (tmp_path / name).write_bytes(b"PickleTrajectory" + pickle.dumps(marker))
    assert refusal(tmp_path).startswith(f"{name} frame 0")
    assert not marker.path.exists()


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("frames", [FRAMES, molecules(3)], ids=["periodic", "nopbc"])
def test_deepmd_virials_become_stress(tmp_path, frames, raw):
    assert_same(read(write_deepmd(tmp_path / "system", frames, raw)), frames, 1e-12)


def test_deepmd_mixed_types_lose_their_virtual_atoms(tmp_path):
    system = write_deepmd(tmp_path / "system", FRAMES)
    np.save(system / "set.000" / "real_atom_types.npy", [[0, 1, 0, 1], [1, 1, -1, 0]])
    frames = read(system)
    assert [str(frames.atoms(index).symbols) for index in range(2)] == ["CuAuCuAu", "Au2Cu"]
    np.testing.assert_array_equal(frames.batch([1]).values["forces"], FRAMES[1].get_forces()[[0, 1, 3]])


def test_deepmd_folders_name_their_splits_and_say_what_is_missing(tmp_path):
    system = write_deepmd(tmp_path / "training_data" / "Cu3Au", FRAMES)
    write_deepmd(tmp_path / "validation_data" / "Cu3Au", crystals(4, seed=1))
    dataset = load(tmp_path)
    assert (len(dataset.train), len(dataset.valid), dataset.keys["virial"]) == (3, 4, ["virial"])
    np.save(system / "set.001" / "energy.npy", np.zeros(2))
    assert "training_data/Cu3Au frame 2: set.001/energy.npy has 2 values" in refusal(tmp_path)
    (system / "type_map.raw").unlink()
    assert "type_map.raw is missing" in refusal(tmp_path)


def test_deepmd_kinds_are_their_elements(tmp_path):
    system = write_deepmd(tmp_path / "system", FRAMES)
    (system / "type_map.raw").write_text("Cu1\nAu_sv\n")
    assert_same(read(system), FRAMES, 1e-12)
    (system / "type_map.raw").write_text("Cu\nCu_spin\n")
    assert "must name a chemical element" in refusal(system)


def test_the_setting_names_the_elements_where_a_deepmd_folder_does_not(tmp_path):
    system = write_deepmd(tmp_path / "system", FRAMES)
    assert_same(read(system, element_names=["H", "O"]), FRAMES, 1e-12)
    (system / "type_map.raw").write_text("Type_0\nType_1\n")
    assert_same(read(system, element_names=["Cu", "Au"]), FRAMES, 1e-12)
    (system / "type_map.raw").unlink()
    assert_same(read(system, element_names=["Cu", "Au"]), FRAMES, 1e-12)
    assert "data.element_names (Cu) must name" in refusal(system, element_names=["Cu"])
