"""Test what is printed and shown for most of the periodic table, and for many values of config_type."""

import math
import re
from pathlib import Path

import pytest
from ase import Atoms
from ase.data import atomic_numbers
from ase.io import write

import mlip
from mlip.cli.main import main
from mlip.core.text import symbols
from mlip.evaluation.breakdown.periodic import Cell, place
from mlip.evaluation.plots import ColorScale
from mlip.models.file.model_file import ModelFile, read_model
from tests.evaluation.pages import HOSTILE, Page
from tests.integrations.tiny import tiny_model

ELEMENTS = (*range(1, 84), *range(89, 95))


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tiny_model(Path("model.safetensors"), elements=ELEMENTS)


def lone_atoms(element, count=10):
    """Return atoms too far apart to feel a force, each with an error of as many meV/Å as its atomic number."""
    atoms = Atoms([element] * count, [(10 * n, 0, 0) for n in range(count)])
    atoms.arrays["REF_forces"] = 0 * atoms.positions + element / 1000
    return atoms


def test_every_element_has_its_own_place():
    known = {"H": (1, 1), "He": (1, 18), "Be": (2, 2), "B": (2, 13), "Sc": (4, 3), "Ba": (6, 2), "La": (8, 3)}
    known |= {"Yb": (8, 16), "Lu": (6, 3), "Au": (6, 11), "U": (9, 6), "Og": (7, 18)}
    assert {symbol: place(atomic_numbers[symbol]) for symbol in known} == known
    assert len({place(element) for element in range(1, 119)}) == 118


def test_many_elements_are_named_in_few_words():
    assert symbols([1, 6, 7, 8, 9]) == "H, C, N, O, F"
    assert symbols(ELEMENTS) == "H–Bi, Ac–Pu"


def test_any_error_fits_its_cell_and_has_a_colour():
    errors = [0.0, 99.96, 9999.4, 9999.6, 5e5, 1e9, math.inf, math.nan]
    values = [Cell("H", 1, 1, True, 1, error, "").value for error in errors]
    assert values == ["0.0", "100", "9999", "10k", "500k", ">1M", ">1M", "nan"]
    shares = [ColorScale.of(errors).share(error) for error in errors]
    assert shares == sorted(shares) and (shares[0], shares[-1]) == (0, 1)


def test_errors_form_a_periodic_table_and_scarce_elements_are_named(model, capsys):
    file = read_model(model)
    ModelFile(file.spec, file.tensors, {"frames_by_element": {"He": 19, "Li": 20, "Be": "many"}}).save(model)
    write("<i>.xyz", [lone_atoms(element, 9 if element == 26 else 10) for element in ELEMENTS[:83]])
    assert main(["evaluate", str(model), "--datadir", "<i>.xyz"]) == 0
    lines = capsys.readouterr().out.splitlines()
    (of_cutoff,) = (line for line in lines if "no neighbour within the cutoff" in line)
    assert len(lines) < 35 and max(len(line) for line in lines if line != of_cutoff) <= 100
    for symbol, value in {"He!": "2.0", "Fe*": "26.0", "Gd": "64.0", "Pu": "-"}.items():
        row = next(n for n, line in enumerate(lines) if symbol in line.split())
        assert lines[row + 1][lines[row].index(symbol) :].split()[0] == value

    page = Page()
    for words in ("training frames: He.", "too few to judge: Fe.", "forces here: Ac, Th, Pa, U, Np, Pu."):
        assert words in page.text and words in "\n".join(lines)
    assert all(words in page.text for words in ("force MAE on <i>", "89 elements (H–Bi, Ac–Pu)", "Bi10"))
    assert re.search(r'grid-area: 4 / 8;[^>]*title="Fe: 26.0, on 9 atoms"', Path("evaluation/report.html").read_text())


def test_a_few_elements_keep_a_list_and_many_sets_share_a_periodic_table(model, capsys):
    mlip.evaluate(model, [lone_atoms(1), lone_atoms(8)])
    assert re.search(r"frames +O +10 +8.00 +8.00", capsys.readouterr().out)
    mlip.evaluate(model, {f"set{element}": [lone_atoms(element)] for element in range(1, 13)})
    assert re.findall("Errors by element.*", capsys.readouterr().out) == [
        "Errors by element: force MAE on all 12 sets, meV/Å"
    ]


def test_of_many_types_the_commonest_and_the_worst_are_printed_and_the_report_has_all(model, capsys):
    frames = [lone_atoms(element, 1 + copy) for element in range(1, 41) for copy in range(2 if element <= 10 else 1)]
    for atoms in frames:
        atoms.info["config_type"] = f"{HOSTILE * 3} type-{atoms.numbers[0]:02}"
    mlip.evaluate(model, frames, output="evaluation")
    printed = capsys.readouterr().out
    assert list(map(int, re.findall(r"type-(\d+)", printed))) == [*range(1, 11), *range(40, 30, -1)]
    assert re.search(r"\(20 others\) +20 +20.5 ", printed)
    assert max(len(line) for line in printed.splitlines() if "type-" in line) < 100
    assert f"{HOSTILE * 3} type-20" in Page().text and "script" not in Page().tags
