"""Units and weights that a file names, and other habits of other programs."""

import codecs

import numpy as np
import pytest
import torch

from mlip.audit.summary import summary_lines
from mlip.config.schema import LossConfig
from mlip.training.loss import BatchLoss
from tests.data.samples import crystals, load, lone_atom, read, refusal, warnings_of, write

HARTREE, BOHR, KCAL, GPA, DEBYE = 27.211386, 0.52917721, 0.04336410, 1 / 160.21766, 0.20819433
BOX = 'Lattice="5 0 0 0 5 0 0 0 5" stress="1 1 1 0 0 0"'


def dimer(tmp_path, header, name="a.xyz"):
    """Every label is 1 in the file's units."""
    text = f"2\nProperties=species:S:1:pos:R:3:forces:R:3 {header}\nSi 0 0 0 -1 0 0\nSi 1 1 1 1 0 0\n"
    (tmp_path / name).write_text(text)
    return tmp_path / name


def scales(path, **settings):
    """Of energy, length, force and stress."""
    batch = read(path, **settings).batch([0])
    values = (
        batch.values["energy"][0],
        batch.positions[1, 0],
        batch.values["forces"][1, 0],
        batch.values["stress"][0, 0],
    )
    return [value.item() for value in values]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("energy-unit=hartree force-unit=hartree/bohr stress-unit=GPa", [HARTREE, 1, HARTREE / BOHR, GPA]),
        ('Energy_Units=kcal/mol forces_units="kcal mol^-1 Å^-1" stress_unit=kB', [KCAL, 1, KCAL, GPA / 10]),
        ("energy_unit=Ry forces_unit=Ry/au unit_stress=eV/Ang**3", [HARTREE / 2, 1, HARTREE / 2 / BOHR, 1]),
        ("units=a.u.", [HARTREE, BOHR, HARTREE / BOHR, HARTREE / BOHR**3]),
        ('units="eV, eV/Angstrom"', [1, 1, 1, 1]),
        ("positions_unit=bohr", [1, BOHR, 1 / BOHR, BOHR**-3]),
        ("REF_energy_unit=meV force_unit=eV/Å stress_unit=eV/Å³", [1e-3, 1, 1, 1]),
        ("formula_units=4 temperature_unit=K units=4", [1, 1, 1, 1]),
    ],
)
def test_a_header_names_its_units(tmp_path, header, expected):
    assert scales(dimer(tmp_path, f"{BOX} energy=1 {header}")) == pytest.approx(expected, rel=1e-6)


def test_a_unit_may_follow_its_number(tmp_path):
    assert scales(dimer(tmp_path, "energy=1 Hartree"))[0] == pytest.approx(HARTREE)
    assert scales(dimer(tmp_path, "energy=1 a frame of a run"))[0] == 1


def test_a_dipole_in_debye(tmp_path):
    frames = read(dimer(tmp_path, 'energy=1 dipole="1 0 0" dipole_unit=Debye'))
    assert frames.column("dipole")[0, 0] == pytest.approx(DEBYE)


@pytest.mark.parametrize("header", ["energy_unit=furlong", "energy_unit=GPa", "energy_unit=eV/atom"])
def test_a_unit_that_is_not_understood_is_refused(tmp_path, header):
    assert f"{header} is no unit" in refusal(dimer(tmp_path, f"energy=1 {header}"))


def test_a_setting_overrules_a_header_only_if_that_is_accepted(tmp_path, caplog):
    path = dimer(tmp_path, f"{BOX} energy=1 energy_unit=Hartree force_unit=Ha/Bohr stress_unit=GPa")
    assert scales(path, energy_unit="Hartree") == pytest.approx([HARTREE, 1, HARTREE / BOHR, GPA])
    assert "header" not in caplog.text
    assert "the header says stress_unit=GPa, which data.stress_unit contradicts" in refusal(path, stress_unit="kbar")
    settings = {"energy_unit": "eV", "stress_unit": "kbar", "accept": ["header_units"]}
    assert scales(path, **settings) == pytest.approx([1, 1, HARTREE / BOHR, GPA / 10])


def test_converted_frames_no_longer_name_the_old_units(tmp_path):
    """They would be converted again from predictions.xyz."""
    assert read(dimer(tmp_path, "energy=1 energy_unit=Hartree step=3")).info(0) == {"step": 3}


@pytest.mark.parametrize(("unit", "factor"), [("GPa", GPA), ("kbar", GPA / 10), ("bar", GPA / 1e4)])
def test_the_stress_unit_is_not_that_of_a_virial(tmp_path, unit, factor):
    assert scales(dimer(tmp_path, f"{BOX} energy=1"), stress_unit=unit) == pytest.approx([1, 1, 1, factor])
    virial = dimer(tmp_path, 'Lattice="5 0 0 0 5 0 0 0 5" energy=1 virial="125 0 0 0 0 0"')
    assert scales(virial, stress_unit=unit)[3] == -1


@pytest.mark.parametrize("vector", ["0.1 0.2 0.3", "0.1, 0.2, 0.3", "0.1 , 0.2 , 0.3", "0.1,0.2,0.3", "1d-1  2e-1\t.3"])
@pytest.mark.parametrize("key", ["dipole", "mu"])
def test_a_vector_without_quotes_is_read_whole(tmp_path, key, vector):
    frames = read(dimer(tmp_path, f"{key}={vector} energy=1"), dipole_key=key)
    assert frames.column("dipole").tolist() == [[0.1, 0.2, 0.3]]


@pytest.mark.parametrize("key", ["charge", "energy", "config_weight"])
def test_one_number_is_never_the_first_of_several(tmp_path, key):
    assert f"{key} must be one number" in refusal(
        dimer(tmp_path, f"{key}=1 2 3"), charge_key="charge" if key == "charge" else None
    )


def test_a_labels_own_weight_scales_its_part_of_the_loss(tmp_path):
    def losses(**info):
        frames = crystals(2)
        frames[0].info |= info
        frames = read(write(tmp_path / "a.xyz", frames))
        batch, loss = frames.batch([0, 1]), BatchLoss(LossConfig(), frames)
        parts = [
            loss.by_frame({name: values + 1}, batch, loss.weights(frames)) for name, values in batch.values.items()
        ]
        return torch.stack(parts), frames.fingerprint

    plain, fingerprint = losses()
    weighted, other = losses(config_energy_weight=0.5, config_forces_weight=2, config_stress_weight=10, Weight=3)
    np.testing.assert_allclose(weighted / plain, [[1.5, 1], [6, 1], [30, 1]])
    assert losses(config_forces_weight=1.0, weight="heavy")[1] == fingerprint
    assert len({fingerprint, other, losses(config_forces_weight=2)[1]}) == 3


def test_the_summary_names_the_units_and_weights_that_were_followed(tmp_path):
    lines = summary_lines(load(dimer(tmp_path, "energy=1 energy_unit=Ha weight=28.1")))
    assert "Units and weights that the frames give: energy_unit=Ha on 1 frame, weight on 1 frame" in lines


def test_an_atom_is_alone_if_no_image_is_within_the_cutoff(tmp_path):
    boxes = [lone_atom("Cu", energy, cell=[side] * 3, pbc=True) for energy, side in ((-0.2, 4.1), (-3.0, 3.9))]
    dataset = load(write(tmp_path / "train.xyz", crystals(3) + boxes))
    assert dataset.isolated.column("energy").tolist() == [-0.2]
    assert len(dataset.train) == 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_labels_survive_any_encoding_of_a_comment(tmp_path, encoding):
    path = dimer(tmp_path, "note=Ångström energy=-2.5")
    path.write_bytes(codecs.encode(path.read_text(), encoding))
    assert read(path).column("energy").tolist() == [-2.5]


LOOKALIKES = {
    "run.dump": ("ITEM: TIMESTEP\n0\n", "looks like a LAMMPS dump"),
    "job.log": ("\n    Welcome to Q-Chem\n", "looks like Q-Chem output"),
    "frames.pkl": ("", "a pickle, which is never opened"),
    "table.dat": ("-1.0\nSi 0.0 0.0 0.0 0.1 0.1 0.1\nSi 1.0 1.0 1.0 -0.1 -0.1 -0.1\n", "atoms with forces"),
    "XDATCAR": ("Si\n1\n5 0 0\n0 5 0\n0 0 5\nSi\n1\nDirect configuration= 1\n0 0 0\n", "put the run's OUTCAR"),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_looks_like_frames_is_named_with_its_mend(tmp_path, name):
    write(tmp_path / "a.xyz", crystals(3))
    (tmp_path / name).write_text(LOOKALIKES[name][0])
    (warning,) = warnings_of(load(tmp_path))
    assert f"{name}: " in warning and LOOKALIKES[name][1] in warning


def test_a_trajectory_of_cp2k_is_told_from_extended_xyz_whatever_its_name(tmp_path):
    assert scales(dimer(tmp_path, "energy=1", "a-pos-1.xyz"), energy_unit="Hartree")[0] == pytest.approx(HARTREE)
    (tmp_path / "pos.xyz").write_text("1\n i =    0, time =    0.000, E =  -0.4999999999\nH 0.0 0.0 0.0\n")
    assert any(text.startswith("pos.xyz: looks like CP2K's") for text in warnings_of(load(tmp_path)))
