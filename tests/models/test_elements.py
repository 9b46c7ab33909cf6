import pytest
import torch
from ase.data import atomic_numbers

from mlip.core.periodic_table import place_of
from mlip.nn.elements import ElementBasis, ElementEmbedding
from mlip.nn.layers import Role

EVERY_ELEMENT = range(1, 119)


def test_places_in_the_periodic_table():
    known = {"H": (1, 1, None), "He": (1, 18, None), "Al": (3, 13, None), "Y": (5, 3, None), "Ba": (6, 2, None)}
    known |= {"La": (6, 3, 0), "Gd": (6, 3, 7), "Lu": (6, 3, 14), "Hf": (6, 4, None), "U": (7, 3, 3)}
    assert {symbol: place_of(atomic_numbers[symbol]) for symbol in known} == known


def test_the_basis_of_every_element_is_what_released_models_were_trained_with():
    basis = ElementBasis()(EVERY_ELEMENT).flatten()
    assert float(basis @ torch.arange(len(basis)).double().sin()) == pytest.approx(2.4796460864060688, abs=1e-10)


def test_each_element_is_distinct_and_nearest_to_its_neighbours():
    basis = ElementBasis()(EVERY_ELEMENT)
    distances = torch.cdist(basis, basis).fill_diagonal_(torch.inf)
    assert distances.min() > 0.1
    for symbol, alike in {"Nd": "Pr Pm", "Ni": "Co Cu", "Rb": "K Cs Sr", "Br": "Se Kr"}.items():
        assert distances[atomic_numbers[symbol] - 1].argmin() + 1 in map(atomic_numbers.get, alike.split())


def test_what_one_element_learns_moves_its_neighbour_more_than_a_far_one():
    elements = [atomic_numbers[symbol] for symbol in ("Nd", "Pm", "F")]
    known = ElementBasis()(elements)
    embedding, species = ElementEmbedding(known, 0.1, 4, Role.INPUT, 1.0).double(), torch.arange(3)
    before = embedding(species).detach()
    embedding(species[:1]).sum().backward()
    torch.optim.SGD(embedding.parameters(), lr=1.0).step()
    own, near, far = (before - embedding(species)).mean(1).tolist()
    assert near > 0.9 * own and far < 0.2 * own
