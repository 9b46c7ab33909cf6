"""Sets of many formulas and elements: their split and their summary."""

import pytest
from ase import Atoms
from ase.data import chemical_symbols

from mlip.audit.summary import summary_lines
from mlip.cli.inspect import run
from mlip.config.schema import DataConfig
from tests.data.samples import CUTOFF, labelled, load, molecules, write


def chain(numbers, step=0):
    positions = [(0, 0, (1.5 + 0.01 * step) * place) for place in range(len(numbers))]
    return labelled(Atoms(numbers, positions), energy=-1.0 * sum(numbers))


def compounds(elements=6):
    """Each pair of elements as AB, BA and A2B2."""
    pairs = [[first, second] for second in range(2, elements + 1) for first in range(1, second)]
    return [chain(numbers) for pair in pairs for numbers in (pair, pair[::-1], pair * 2)]


def summary(path, **settings):
    return "\n".join(summary_lines(load(path, **settings)))


@pytest.mark.parametrize("group_by", ["auto", "formula"])
def test_a_formula_stays_on_one_side_with_its_supercells_and_no_element_is_lost(tmp_path, group_by):
    write(tmp_path / "a.xyz", [*compounds(), chain([1, 29]), chain([1, 1, 29, 29])])
    for seed in range(6):
        dataset = load(tmp_path, group_by=group_by, split_seed=seed, valid_fraction=0.3)
        formulas = [
            {frames.atoms(index).get_chemical_formula(empirical=True) for index in range(len(frames))}
            for frames in dataset.named().values()
        ]
        assert all(formulas) and sum(map(len, formulas)) == 16
        assert dataset.train.elements == dataset.frames.elements


def test_the_main_formula_of_a_mixed_set_and_each_config_type_stay_in_training(tmp_path):
    frames = [*compounds(), *molecules(9, name="H2O")]
    for atoms in frames[:3]:
        atoms.info["config_type"] = "rare"
    write(tmp_path / "a.xyz", frames)
    for seed in range(10):
        train = load(tmp_path, split_seed=seed, valid_fraction=0.3).train
        assert "rare" in train.config_types()[0] and 8 in train.elements


def test_a_mixed_set_that_can_spare_no_formula_still_has_validation_frames(tmp_path):
    frames = [chain([1, number], step) for number in range(2, 14) for step in (0, 7, 3, 9, 1)]
    dataset = load(write(tmp_path / "train.xyz", frames))
    assert len(dataset.valid) == 6 and dataset.train.elements == dataset.frames.elements


def test_an_info_key_named_formula_splits_as_any_other_key(tmp_path):
    frames = molecules(20)
    for index, atoms in enumerate(frames):
        atoms.info["formula"] = atoms.info["twin"] = f"X{index // 2}"
    write(tmp_path / "a.xyz", frames)
    by_formula, by_twin = load(tmp_path, group_by="formula"), load(tmp_path, group_by="twin")
    assert len(by_formula.valid) == 2 and by_formula.fingerprint == by_twin.fingerprint


def test_only_a_mixed_set_is_told_that_it_validates_on_its_own_formulas(tmp_path):
    mixed = write(tmp_path / "mixed.xyz", compounds())
    assert "so expect larger errors on new formulas; data.group_by=formula" in summary(mixed, group_by=None)
    assert "The validation set is 1 whole formula\n" in summary(mixed) and "new formulas" not in summary(mixed)
    assert "formulas" not in summary(mixed, group_by="formula")
    alloy = [chain([29] * count + [79] * (23 - count), step) for count in range(24) for step in range(2)]
    assert "formulas" not in summary(write(tmp_path / "alloy.xyz", alloy))


def test_a_config_type_with_no_validation_frame_is_named(tmp_path):
    frames = molecules(5)
    for atoms, name in zip(frames, ["bulk", "slab", "slab", "bulk"], strict=False):
        atoms.info["config_type"] = name
    write(tmp_path / "train.xyz", [*frames[:3], frames[4]])
    write(tmp_path / "valid.xyz", frames[3:4])
    assert "No validation frame has the config_type slab (2 training frames), so" in summary(tmp_path)


def test_the_whole_periodic_table_fits_on_a_screen_and_scarce_elements_are_named(tmp_path, capsys):
    common = [chain(list(range(1, 84)), step) for step in range(20)]
    write(tmp_path / "train.xyz", [*common, chain([1, 92]), chain([1, 94]), chain([2, 94])])
    run(DataConfig(path=str(tmp_path), valid_fraction=0), CUTOFF, as_json=False)
    text = capsys.readouterr().out
    assert "85 elements in training: H–Bi, U, Pu" in text
    assert "Too little training data for 2 elements, in under 20 frames: U (1), Pu (2)" in text
    assert len(set(text.replace(",", " ").split()) & set(chemical_symbols)) < 10


def test_a_small_set_of_one_molecule_blames_no_element(tmp_path):
    assert "Too little" not in summary(write(tmp_path / "a.xyz", molecules(5)))
