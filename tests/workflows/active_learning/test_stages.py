"""Exploring, labelling and matching results, each on its own."""

import ase.io
import numpy as np
import pytest
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms

from mlip.config.schema import DataConfig
from mlip.core.errors import UserError
from mlip.system.owned_folder import OwnedFolder
from mlip.workflows.active_learning.exploration import LEAST_WALKERS, Exploration
from mlip.workflows.active_learning.labelling import MOST_DEATHS, LabelFolder, Labeller
from mlip.workflows.active_learning.returned import find_returned
from mlip.workflows.teaching.structures import bare_structure, labelled_structure, with_labels
from tests.data.samples import crystals, read, write
from tests.readers.writers.vasp import outcar
from tests.samples import labelled
from tests.workflows.active_learning.calculators import spoilt


class Forces:
    """In the place of a model."""

    def __init__(self, of_structure):
        self.of_structure = of_structure

    def predict(self, structures, head):
        return [{"forces": self.of_structure(atoms)} for atoms in structures]


def explored(start, forces, steps, kelvin=600):
    start.info["MLIP_origin"] = "start"
    exploration = Exploration(Forces(forces), None, lambda: start, kelvin, np.random.default_rng(0))
    return list(exploration.samples(1, steps)), exploration.restarts


def returned(folder, wanted, **config):
    found = find_returned(
        [folder], {(1, index): atoms for index, atoms in wanted.items()}, DataConfig(**config), 4.0, {}
    )
    return {index: atoms for (_, index), atoms in found.labels.items()}


def test_walkers_sample_the_temperature_that_is_asked_for():
    start, stiffness = molecule("CH4"), 20.0
    samples, restarts = explored(start, lambda atoms: stiffness * (start.positions - atoms.positions), 800, 300)
    squares = [np.square(atoms.positions - start.positions).mean() for atoms in samples[len(samples) // 2 :]]
    assert not restarts
    assert stiffness * np.mean(squares) / ase.units.kB == pytest.approx(300, rel=0.15)


@pytest.mark.parametrize("pull", [np.nan, 1e6, 2.0, -2.0], ids=["not finite", "explodes", "collapses", "flies apart"])
def test_a_bad_model_still_gives_sound_frames(pull):
    samples, restarts = explored(molecule("N2"), lambda atoms: pull * (atoms.positions[::-1] - atoms.positions), 100)
    assert restarts and len(samples) >= LEAST_WALKERS
    assert all(0.9 < atoms.get_distance(0, 1) < 2.9 for atoms in samples)


def test_a_slab_is_strained_in_its_plane_only():
    slab = fcc111("Cu", (2, 2, 2), vacuum=6, periodic=True)
    for atoms in explored(slab, lambda atoms: np.zeros((len(atoms), 3)), 1)[0]:
        np.testing.assert_allclose(atoms.cell[2], slab.cell[2], atol=1e-9)
        assert 0 < np.abs(atoms.cell[:2] - slab.cell[:2]).max() < 0.1 * slab.cell.lengths()[0]


def test_a_frame_that_keeps_killing_the_job_is_given_up(tmp_path):
    class Deadly(EMT):
        def calculate(self, *_):
            raise GeneratorExit  # nothing catches it, so the files are left as a kill leaves them

    with OwnedFolder(tmp_path).acquire(0) as owner:
        labeller, folder = Labeller(Deadly(), (), owner), LabelFolder(tmp_path)
        for _ in range(MOST_DEATHS):
            with pytest.raises(GeneratorExit):
                labeller.label_all({0: bulk("Cu")}, folder)
        labeller.label_all({0: bulk("Cu")}, folder)
    assert "the job died 3 times" in folder.failure(0)


def test_vasp_runs_are_found_sorted_wrapped_and_beside_a_crashed_one(tmp_path):
    wanted = {}
    for index in range(4):
        wanted[index] = atoms = bulk("Cu", a=3.7, cubic=True)
        atoms.symbols[2], atoms.info = "Au", {"charge": index}
        atoms.rattle(0.02, index)
        atoms.set_constraint(FixAtoms([0]))
        result = atoms[[2, 3, 0, 1]]
        result.set_constraint()
        result.wrap()
        text = outcar([labelled(result, "energy", "forces", "stress")])
        (run := tmp_path / f"job-{9 - index}").mkdir()
        (run / "OUTCAR").write_text(text[: len(text) // 2] if index == 1 else text)
    found = returned(tmp_path, wanted, energy_key="dft_e")
    assert list(found) == [0, 2, 3]
    for index, atoms in found.items():
        assert atoms.info == {"charge": index} and atoms.constraints[0].index.tolist() == [2]
        true = labelled(wanted[index].copy(), "forces").calc.results["forces"]
        np.testing.assert_allclose(atoms.calc.results["forces"], true[[2, 3, 0, 1]], atol=1e-5)


def test_a_molecule_is_found_turned_and_in_a_box(tmp_path):
    wanted = {index: molecule("CH3OH") for index in range(3)}
    for seed, atoms in wanted.items():
        atoms.rattle(0.02, seed)
    result = wanted[1].copy()
    result.rotate(40, "x")
    result.center(vacuum=5)
    result.pbc = True
    ase.io.write(tmp_path / "result.xyz", labelled(result, "energy", "forces"))
    assert list(returned(tmp_path, wanted)) == [1]


@pytest.mark.parametrize("mistake", [{}, {"forces": -1}, {"stress": -1}, {"zero": 0.01}, {"forces": 1.1}], ids=str)
def test_two_results_of_a_frame_must_agree_in_any_order_and_orientation(tmp_path, mistake):
    frame = bulk("Cu", cubic=True)
    frame.rattle(0.1)
    turned = frame[::-1]
    turned.rotate(40, "x", rotate_cell=True)
    labels = spoilt(labelled(turned, "energy", "forces", "stress").calc.results, len(frame), **mistake)
    ase.io.write(tmp_path / "a.xyz", with_labels(turned, labels))
    ase.io.write(tmp_path / "b.xyz", labelled(frame.copy(), "energy", "forces", "stress"))
    if mistake:
        with pytest.raises(UserError, match=r"\.xyz frame 0 and .*\.xyz frame 0 .* disagree; remove the wrong one"):
            returned(tmp_path, {0: frame})
        (tmp_path / "a.xyz").unlink()
    energy = returned(tmp_path, {0: frame})[0].get_potential_energy()
    assert energy == pytest.approx(labelled(frame, "energy").get_potential_energy())


def test_a_result_with_another_charge_than_its_frame_is_refused(tmp_path):
    frame, result = molecule("H2O", info={"charge": 1}), labelled(molecule("H2O"), "energy", "forces")
    result.info["charge"] = 0
    ase.io.write(tmp_path / "a.xyz", result)
    with pytest.raises(UserError, match="total charge of 0, and its frame has 1"):
        returned(tmp_path, {0: frame})
    result.info["charge"] = 1
    ase.io.write(tmp_path / "a.xyz", result)
    assert returned(tmp_path, {0: frame})[0].info == {"charge": 1}


def test_a_copy_keeps_its_weights_and_a_frame_to_label_has_none(tmp_path):
    (atoms,) = crystals(1)
    atoms.info |= {"Weight": 0.5, "config_forces_weight": 3.0}
    frames = read(write(tmp_path / "a.xyz", [atoms]))
    assert bare_structure(frames, 0).info.keys() == {"MLIP_origin"}
    copy = read(write(tmp_path / "b.xyz", [labelled_structure(frames, 0)]))
    assert [copy.column(name).item() for name in ("weight", "energy_weight", "forces_weight")] == [0.5, 1, 3]
