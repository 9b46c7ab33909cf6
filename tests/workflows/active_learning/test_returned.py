"""Results from elsewhere are matched with the frames that were selected."""

import ase.io
import numpy as np
import pytest
from ase.build import bulk, molecule
from ase.constraints import FixAtoms

from mlip.config.schema import DataConfig
from mlip.core.errors import UserError
from mlip.workflows.active_learning.labelling.returned import find_returned
from mlip.workflows.teaching.structures import bare_structure, labelled_structure, with_labels
from tests.data.samples import crystals, read, write
from tests.readers.writers.vasp import outcar
from tests.samples import labelled
from tests.workflows.active_learning.calculators import spoilt


def returned(folder, wanted, **config):
    found = find_returned(
        [folder], {(1, index): atoms for index, atoms in wanted.items()}, DataConfig(**config), 4.0, {}
    )
    return {index: atoms for (_, index), atoms in found.labels.items()}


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
