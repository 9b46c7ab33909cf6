"""Test ANI's files, in Hartree and Å, and SPICE's, which have gradients and are in Hartree and Bohr."""

import gzip
import sys

import numpy as np
import pytest
from ase import Atoms

from mlip.core.errors import UserError
from mlip.readers.discovery.files import find_sources
from tests.data.samples import assert_same, labelled, molecules, read, refusal, write
from tests.readers.mishaps import agrees, raw_frames, steps

h5py = pytest.importorskip("h5py")

HARTREE, BOHR = 27.211386, 0.5291772
POSITIONS = np.array([[[0, 0, 0], [1, 0, 0.1], [0, 1, 0.2]], [[0, 0, 0], [1.1, 0, 0], [0, 0.9, 0]]])
FORCES, ENERGIES = np.arange(18).reshape(2, 3, 3) / 100 - 0.05, np.array([-76.4, -76.3])
ANI_1 = {"species": np.array(["O", "H", "H"], "S1"), "coordinates": POSITIONS, "energies": ENERGIES}
ANI_2X = ANI_1 | {"species": [[8, 1, 1]] * 2, "forces": FORCES, "D3.energy-corrections": [1.0, 1.0]}
ANI_1X = {
    "atomic_numbers": [8, 1, 1],
    "coordinates": POSITIONS,
    "ccsd(t)_cbs.energy": [np.nan, -76.6],
    "wb97x_dz.energy": ENERGIES,
    "wb97x_dz.forces": FORCES,
    "wb97x_dz.cm5_charges": [[-0.6, 0.3, 0.3]] * 2,
    "wb97x_tz.energy": ENERGIES - 0.1,
    "wb97x_tz.forces": [FORCES[0] * 2, FORCES[1] * np.nan],
}
SPICE = {
    "atomic_numbers": [8, 1, 1],
    "conformations": POSITIONS / BOHR,
    "dft_total_energy": ENERGIES,
    "formation_energy": [-0.3, -0.2],
    "dft_total_gradient": -FORCES * BOHR,
    "smiles": [b"[O:1]([H:2])[H:3]"],
    "subset": [b"SPICE Water"],
}


def write_hdf5(path, groups):
    with h5py.File(path, "w") as file:
        for group, datasets in groups.items():
            for name, values in datasets.items():
                file[f"{group}/{name}"] = values
    return path


def waters(with_forces=True):
    forces = [{"forces": values * HARTREE} if with_forces else {} for values in FORCES]
    return [labelled(Atoms("OHH", POSITIONS[i]), energy=ENERGIES[i] * HARTREE, **forces[i]) for i in range(2)]


@pytest.mark.parametrize("datasets", [ANI_1, ANI_1X, ANI_2X, SPICE], ids=["ANI-1", "ANI-1x", "ANI-2x", "SPICE"])
def test_units_and_signs(tmp_path, datasets):
    write_hdf5(tmp_path / "download", {"gdb11/water": datasets, "gdb11/empty": SPICE | {"conformations": []}})
    assert_same(read(tmp_path, energy_unit="eV"), waters(datasets is not ANI_1), 1e-4)


def test_energy_and_forces_are_of_one_level(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"H2O": ANI_1X})
    for keys in ({"energy_key": "wb97x_tz.energy"}, {"forces_key": "wb97x_tz.forces"}):
        first, second = waters()[0], waters(with_forces=False)[1]
        first.calc.results["forces"] *= 2
        for atoms in (first, second):
            atoms.calc.results["energy"] -= 0.1 * HARTREE
        assert_same(read(path, **keys), [first, second], 1e-4)
    gap, frame = steps(path, energy_key="ccsd(t)_cbs.energy")
    assert "no ccsd(t)_cbs.energy" in gap.reason and frame.arrays == {} and frame.info["ccsd(t)_cbs.energy"] == -76.6
    assert "name one of ccsd(t)_cbs.energy, wb97x_dz.energy" in refusal(path, energy_key="wb97x")
    charges = raw_frames(path, charges_key="wb97x_dz.cm5_charges")[0].arrays["wb97x_dz.cm5_charges"]
    assert charges.tolist() == [-0.6, 0.3, 0.3]


def test_ani_1s_frames_of_high_energy_are_counted(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"a": ANI_1 | {"coordinatesHE": POSITIONS[:1] * 2, "energiesHE": [-75.0]}})
    assert "data.energy_key=energiesHE" in steps(path)[2].reason
    (frame,) = steps(path, energy_key="energiesHE")
    assert frame.info["energiesHE"] == -75 and frame.positions[1, 0] == 2


@pytest.mark.parametrize(
    ("smiles", "charge"), [("[O:1]([H:2])-[H:3]", 0), ("[O-:1][H:2].[H+:3]", 0), ("[Mg+2:1].[Cl-:2]", 1), ("[S--]", -2)]
)
def test_spices_total_charge_is_that_of_its_smiles(tmp_path, smiles, charge):
    frame = raw_frames(write_hdf5(tmp_path / "a.hdf5", {"a": SPICE | {"smiles": [smiles.encode()]}}))[0]
    assert (frame.info["charge"], frame.info["subset"], frame.info["group"]) == (charge, "SPICE Water", "a")


def test_units_attributes_count(tmp_path):
    path = write_hdf5(tmp_path / "a.hdf5", {"a": SPICE | {"conformations": POSITIONS, "dft_total_gradient": -FORCES}})
    with h5py.File(path, "a") as file:
        file["a/conformations"].attrs["units"] = "angstrom"
        file["a/dft_total_gradient"].attrs["units"] = "hartree/angstrom"
    assert_same(read(path), waters(), 1e-4)
    with h5py.File(path, "a") as file:
        file["a/conformations"].attrs["units"] = "nanometer"
    assert "nanometer" in refusal(path)


def test_other_files_are_passed_over(tmp_path):
    write(tmp_path / "a.xyz", molecules(1))
    for name in ("vaspout.h5", "own.h5"):
        write_hdf5(tmp_path / name, {"results": {"positions": POSITIONS, "forces": FORCES}})
    write_hdf5(tmp_path / "weights.h5", {"layer": {"bias": [1.0]}})
    write_hdf5(tmp_path / "crystals.h5", {"a": ANI_2X | {"cell": np.eye(3)}})
    sources, passed_over = find_sources(str(tmp_path))
    assert [source.name for source in sources] == ["a.xyz"]
    assert [name for name, why in passed_over.items() if why.may_be_frames] == ["crystals.h5", "own.h5"]


def test_without_h5py_there_is_the_install_line(tmp_path, monkeypatch):
    path = write_hdf5(tmp_path / "a.h5", {"a": ANI_1})
    write(tmp_path / "b.xyz", molecules(1))
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert "pip install h5py" in find_sources(str(tmp_path))[1]["a.h5"].reason
    assert "pip install h5py" in refusal(path)


def test_only_what_the_file_itself_holds_is_read(tmp_path):
    other, path = write_hdf5(tmp_path / "other.h5", {"a": ANI_1}), write_hdf5(tmp_path / "a.h5", {"a": ANI_1})
    FORCES.tofile(tmp_path / "forces.bin")
    with h5py.File(path, "a") as file:
        file["linked"], file["a/loop"] = h5py.ExternalLink(other, "/a"), file["/"]
        file.create_dataset("a/forces", FORCES.shape, float, external=str(tmp_path / "forces.bin"))
    assert_same(read(path), waters(with_forces=False), 1e-4)


def test_a_small_file_cannot_claim_endless_frames(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"a": {"species": ANI_1["species"]}})
    with h5py.File(path, "a") as file:
        file.create_dataset("a/coordinates", (10**10, 3, 3), float, chunks=True)
        file.create_dataset("a/energies", (10**10,), float, chunks=True)
    assert "beyond the limit" in refusal(path)


def test_compression_and_letter_case(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"a": SPICE})
    path.rename(tmp_path / "A.H5.GZ").write_bytes(gzip.compress((tmp_path / "A.H5.GZ").read_bytes()))
    assert_same(read(tmp_path), waters(), 1e-4)


def test_a_file_cut_short(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"a": SPICE})
    path.write_bytes(path.read_bytes()[:-100])
    assert all("truncated file" in refusal(place) for place in (path, tmp_path))


@pytest.mark.parametrize("datasets", [ANI_2X, SPICE], ids=["ANI", "SPICE"])
def test_damage(tmp_path, datasets):
    """A dataset is lost, shortened, flattened or made text."""
    random, path = np.random.default_rng(0), tmp_path / "a.h5"
    clean = raw_frames(write_hdf5(path, {"a": datasets}))
    for _ in range(20):
        name = random.choice([key for key in datasets if key not in ("smiles", "subset", "dft_total_energy")])
        values = np.asarray(datasets[name])
        damaged = [None, values[:-1], values.ravel(), np.full(values.shape, b"?")][random.integers(4)]
        write_hdf5(
            path, {"a": {key: value for key, value in (datasets | {name: damaged}).items() if value is not None}}
        )
        try:
            frames = [frame for frame in raw_frames(path) if frame.numbers.all()]  # the cache refuses the others
        except UserError as error:
            assert "cannot be read as" not in str(error)
        else:
            assert all(any(agrees(frame, original) for original in clean) for frame in frames)
