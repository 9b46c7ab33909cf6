import numpy as np
import pytest
from ase import Atoms

from mlip.data.references import fit_reference_energies
from tests.data.samples import labelled, read, write

TRUE = {2: 0.0, 13: -3.7, 14: -5.4, 29: -4.1, 79: -3.2}


def cell(numbers, work=0.0, error=0.0):
    """Compressed until P·V is `work` an atom, which raises the energy by half of that."""
    atoms = Atoms(numbers, [(0, 0, 3.0 * n) for n in range(len(numbers))], cell=[3, 3, 3 * len(numbers)], pbc=True)
    energy = sum(TRUE[number] for number in numbers) + len(atoms) * (work / 2 + error)
    return labelled(atoms, energy=energy, stress=[-work / 27] * 3 + [0] * 3)


def alloys(count=120):
    rng = np.random.default_rng(0)
    return [cell(rng.choice([13, 14, 29], 4), rng.uniform(0, 1), rng.normal(0, 0.02)) for _ in range(count)]


def errors(frames, element, tmp_path):
    """Of the plain fit and of the robust one, beside silicon's: a shift of all elements does no harm."""
    frames = read(write(tmp_path / "a.xyz", frames))
    for robust in (False, True):
        fitted = dict(zip(frames.elements, fit_reference_energies(frames, frames.elements, robust=robust), strict=True))
        yield abs(fitted[element] - fitted[14] - (TRUE[element] - TRUE[14]))


def test_an_element_that_is_seen_only_compressed_keeps_its_energy(tmp_path):
    plain, robust = errors([*alloys(), *(cell([2, 2, 13, 29], work) for work in np.linspace(8, 20, 10))], 2, tmp_path)
    assert robust < 0.1 and plain > 10


def test_a_wrong_frame_does_not_move_the_energies(tmp_path):
    plain, robust = errors([*alloys(), cell([13] * 4, error=50)], 13, tmp_path)
    assert robust < 0.05 and plain > 1


def test_a_trace_element_does_not_absorb_the_error_of_its_frame(tmp_path):
    rng = np.random.default_rng(1)
    rough = [cell(rng.choice([13, 14, 29], 4), error=rng.normal(0, 0.5)) for _ in range(120)]
    plain, robust = errors([*rough, cell([79] + [29] * 63, error=0.5)], 79, tmp_path)
    assert robust < 3 and plain > 25


def test_a_trace_element_whose_energy_is_truly_far_from_the_others_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setitem(TRUE, 79, -900.0)
    assert max(errors([*alloys(), cell([79] + [29] * 63, work=0.5)], 79, tmp_path)) < 5


def test_the_mean_energy_stays_fitted(tmp_path):
    frames = read(write(tmp_path / "a.xyz", alloys()))
    fitted = frames.composition()[:, list(frames.elements)] @ fit_reference_energies(frames, (13, 14, 29), robust=True)
    assert fitted.mean() == pytest.approx(frames.column("energy").mean())
