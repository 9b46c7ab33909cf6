import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk

from mlip.audit.summary import summary_lines
from mlip.config.schema import DataConfig
from mlip.data.references import fit_reference_energies
from mlip.preparation.prepare import load_dataset
from tests.data.samples import (
    CUTOFF,
    assert_same,
    crystals,
    labelled,
    load,
    lone_atom,
    molecules,
    read,
    refusal,
    rekeyed,
    write,
)

FRAMES = crystals(3)


@pytest.mark.parametrize(
    ("energy", "forces"),
    [("energy", "forces"), ("REF_energy", "REF_forces"), ("dft_energy", "dft_forces"), ("Energy", "force")],
)
def test_usual_keys_are_detected_printed_and_saved(tmp_path, energy, forces):
    frames = rekeyed(FRAMES, energy=energy, forces=forces, stress="stress")
    for atoms in frames:
        atoms.info |= {"kinetic_energy": 1.0, "MACE_energy": 2.0}
    dataset = load(write(tmp_path / "a.xyz", frames))
    assert_same(dataset.frames, FRAMES)
    assert (dataset.keys["energy"], dataset.keys["forces"]) == ([energy], [forces])
    assert f"from {energy}, forces on 3 from {forces}," in summary_lines(dataset)[1]


@pytest.mark.parametrize("label", ["energy", "forces", "stress"])
def test_two_keys_must_agree_or_the_user_picks_one(tmp_path, label):
    frames = crystals(3)
    for atoms in frames:
        (atoms.arrays if label == "forces" else atoms.info)[f"REF_{label}"] = atoms.calc.results[label].copy()
    assert_same(read(write(tmp_path / "a.xyz", frames)), FRAMES)
    (frames[1].arrays if label == "forces" else frames[1].info)[f"REF_{label}"] += 0.002
    message = refusal(write(tmp_path / "a.xyz", frames))
    assert message.startswith("a.xyz frame 1")
    assert f"data.{label}_key=REF_{label}" in message
    assert f"data.{label}_key={label}" in message
    assert_same(read(tmp_path, **{f"{label}_key": label}), FRAMES)


def test_a_virial_must_agree_with_the_stress_beside_it(tmp_path):
    frames = crystals(3)
    for atoms in frames:
        atoms.info["virial"] = -atoms.get_volume() * atoms.get_stress(voigt=False)
    assert_same(read(write(tmp_path / "a.xyz", frames)), FRAMES)
    frames[0].info["virial"] *= -1
    assert "data.virial_key=virial" in refusal(write(tmp_path / "a.xyz", frames))
    assert_same(read(tmp_path, stress_key="stress"), FRAMES)
    np.testing.assert_allclose(
        read(tmp_path, virial_key="virial").batch([0]).values["stress"][0], -FRAMES[0].get_stress()
    )


def test_free_energy_wins_over_energy_and_that_is_said(tmp_path):
    frames = [labelled(atoms, energy=-1.0, free_energy=-1.5) for atoms in FRAMES]
    dataset = load(write(tmp_path / "a.xyz", frames))
    assert (dataset.train.batch([0]).values["energy"].item(), dataset.keys["energy"]) == (-1.5, ["free_energy"])
    assert any("free energy is used" in line for line in summary_lines(dataset))
    assert load(tmp_path, energy_key="energy").train.batch([0]).values["energy"].item() == -1.0
    frames[0].info["REF_energy"] = -7.0
    assert "data.energy_key=REF_energy" in refusal(write(tmp_path / "a.xyz", frames))


def test_absent_labels_are_refused_with_the_keys_present(tmp_path):
    write(tmp_path / "a.xyz", rekeyed(FRAMES, energy="U0", forces="grad", stress="sigma"))
    for settings in ({}, {"energy_key": "E"}, {"energy_key": "U0", "virial_key": "W"}):
        assert "The keys present are U0, grad, sigma" in refusal(tmp_path, **settings)
    assert_same(read(tmp_path, energy_key="U0", forces_key="grad", stress_key="sigma"), FRAMES)
    assert not read(tmp_path).has("energy").any()


def test_missing_labels_are_masked_and_stay_out_of_the_statistics(tmp_path, caplog):
    frames = [labelled(FRAMES[0], energy=-8.0), labelled(FRAMES[1], forces=np.full((4, 3), 0.5)), FRAMES[2].copy()]
    dataset = load(write(tmp_path / "a.xyz", frames))
    assert_same(dataset.frames, frames)
    assert (len(dataset.train), dataset.statistics.forces_rms) == (2, 0.5)
    assert dataset.statistics.references[0].energies @ [3, 1] == pytest.approx(-8.0)
    assert "1 frame with no label, the first being a.xyz frame 2" in caplog.text


def test_a_molecule_in_a_box_has_no_stress(tmp_path):
    atoms = FRAMES[0].copy()
    atoms.pbc = False
    batch = read(write(tmp_path / "a.xyz", [labelled(atoms, **FRAMES[0].calc.results)]), stress_key="stress").batch([0])
    assert (batch.has["stress"].item(), batch.volume.item(), batch.values["stress"].any().item()) == (False, 0, False)


def test_weights(tmp_path):
    frames = crystals(3)
    frames[0].info["config_weight"] = 2
    frames[1].info["config_stress_weight"] = 0.0
    found = read(write(tmp_path / "a.xyz", frames))
    assert (found.weights.tolist(), found.has("stress").tolist()) == ([2, 1, 1], [True, False, True])
    assert found.batch([0, 2]).weight.tolist() == [2, 1]
    frames[2].info["config_weight"] = -1
    assert "frame 2: config_weight=-1" in refusal(write(tmp_path / "a.xyz", frames))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("energy", "the energy is NaN or inf"),
        ("forces", "the force on atom 2 is NaN or inf"),
        ("stress", "the stress is NaN or inf"),
        ("position", "the position of atom 2 is NaN or inf"),
        ("same spot", "atoms 0 and 2 coincide"),
        ("same spot in the next cell", "atoms 0 and 2 coincide"),
    ],
)
def test_an_invalid_frame_is_refused_or_skipped_and_counted(tmp_path, caplog, fault, message):
    frames = crystals(3)
    atoms, results = frames[1], frames[1].calc.results
    if fault == "energy":
        results["energy"] = np.nan
    elif fault in results:
        results[fault][2] = np.inf
    else:
        atoms.positions[2] = np.nan if fault == "position" else atoms.positions[0] + atoms.cell[0] * ("next" in fault)
    frames[1] = labelled(atoms, **results)
    refused = refusal(write(tmp_path / "a.xyz", frames))
    assert refused.startswith(f"a.xyz frame 1: {message}")
    assert "data.skip_invalid=true" in refused
    kept = load(tmp_path, skip_invalid=True).frames
    assert_same(kept, FRAMES[::2])
    assert kept.origin(1) == "a.xyz frame 2"
    assert f"Skipped 1 invalid frame (a.xyz frame 1: {message}" in caplog.text


def test_millielectronvolts_survive_huge_offsets(tmp_path):
    offsets = {1: -13.6, 6: -1.03e6, 8: -2.04e6}
    names = ["H2O", "CH4", "CO2", "CH3OH", "C6H6"]
    frames = [molecules(1, name=name)[0] for name in names for _ in range(2)]
    frames = [
        labelled(atoms, energy=sum(offsets[z] for z in atoms.numbers) + 1e-3 * len(atoms) * (-1) ** index)
        for index, atoms in enumerate(frames)
    ]
    statistics = load(write(tmp_path / "train.xyz", frames), valid_fraction=0).statistics
    np.testing.assert_allclose(statistics.references[0].energies, list(offsets.values()), rtol=0, atol=1e-7)
    assert statistics.energy_residual_rms == pytest.approx(1e-3, abs=1e-8)


def test_one_composition_fits_its_mean_energy(tmp_path):
    frames = molecules(6)
    statistics = load(write(tmp_path / "train.xyz", frames), valid_fraction=0).statistics
    energies = np.array([atoms.get_potential_energy() for atoms in frames])
    assert statistics.elements == (1, 6, 8)
    assert statistics.references[0].energies @ [4, 1, 1] == pytest.approx(energies.mean(), abs=1e-9)
    assert statistics.energy_residual_rms == pytest.approx(energies.std() / 6)
    assert (statistics.mean_atoms, statistics.mean_neighbors) == (6, 5)


def test_the_fit_takes_other_energies_and_leaves_absent_elements_at_zero(tmp_path):
    frames = read(write(tmp_path / "a.xyz", molecules(1, name="H2") + molecules(1, name="H2O")))
    np.testing.assert_allclose(fit_reference_energies(frames, (1, 6, 8), np.array([2.0, 5.0])), [1, 0, 3], atol=1e-12)


def test_a_lone_atom_sets_its_reference_energy_but_a_one_atom_crystal_is_data(tmp_path, caplog):
    boxed = lone_atom("Au", -0.3, cell=[20, 20, 20], pbc=True)
    boxed.info["config_type"] = "IsolatedAtom"
    crystal = labelled(bulk("Cu"), energy=-3.5)
    lone = [lone_atom("H", -13.0), lone_atom("H", -13.6), boxed, lone_atom("Xe", -1.0)]
    dataset = load(write(tmp_path / "train.xyz", [*lone, crystal, *molecules(1, name="H2O"), FRAMES[0]]))
    statistics = dataset.statistics
    assert (len(dataset.train), statistics.elements, statistics.references[0].pinned) == (3, (1, 8, 29, 79), (1, 79))
    assert statistics.references[0].energies[[0, 3]].tolist() == [-13.6, -0.3]
    assert statistics.references[0].energies[1] == pytest.approx(
        dataset.train.batch([1]).values["energy"].item() + 27.2
    )
    assert dataset.split["isolated_atoms"] == {"train.xyz": "0-3"}
    assert "differ by 0.6 eV" in caplog.text


@pytest.mark.parametrize("name", ["valid.xyz", "test.xyz"])
def test_an_element_that_training_never_sees_is_named(tmp_path, name):
    write(tmp_path / "train.xyz", FRAMES)
    write(tmp_path / name, [FRAMES[0], labelled(Atoms("N2", [[0, 0, 0], [0, 0, 1.1]]), energy=-1.0)])
    message = refusal(tmp_path)
    assert message.startswith(f"N occurs in validation or test frames, first in {name} frame 1")
    assert "known are Cu, Au" in message
    assert len(load_dataset(DataConfig(path=str(tmp_path)), CUTOFF, known_elements=[7]).frames) == 5
