"""The sample follows the ML_AB page of the VASP wiki: eV, Å, and kbar that are positive in compression."""

import pytest

from mlip.core.errors import UserError
from mlip.readers.raw import UnfinishedStep
from tests.data.samples import assert_same, read, refusal
from tests.readers.mishaps import check_damage, check_ways_of_saving, steps, write_files
from tests.readers.writers.vasp import FRAMES, KBAR, rows

STARS, BAR, RULE = (50 * character + "\n" for character in "*=-")
ROW = 3 * "  %.12E"


def section(title, body, above=BAR):
    return f"{above}     {title}\n{RULE}{body}"


def configuration(number, atoms):
    energy, forces, stress = atoms.calc.results.values()
    xx, yy, zz, yz, zx, xy = -stress / KBAR
    return "".join(
        [
            f"{STARS}     Configuration num.      {number}\n",
            section("System name", "     Forces on Cu3Au\n"),
            section("The number of atom types", "       2\n"),
            section("The number of atoms", "         4\n"),
            section("Atom types and atom numbers", "     Au      1\n     Cu      3\n", STARS),
            section("CTIFOR", "  2.000000000000000E-003\n"),
            section("Primitive lattice vectors (ang.)", rows(ROW, atoms.cell.array)),
            section("Atomic positions (ang.)", rows(ROW, atoms.positions)),
            section("Total energy (eV)", f"  {energy:.12f}\n"),
            section("Forces (eV ang.^-1)", rows(ROW, forces)),
            section("Stress (kbar)", f"     XX YY ZZ\n{RULE}" + rows(ROW, [(xx, yy, zz)])),
            section("XY YZ ZX", rows(ROW, [(xy, yz, zx)]), RULE),
        ]
    )


def ml_ab(frames):
    text = " 1.0 Version\n" + section("The number of configurations", f"{len(frames):10}\n", STARS)
    text += section("The atom types in the data file", "     Au Cu\n", STARS)
    text += section("Reference atomic energy (eV)", "  -1.0  -2.0\n", STARS)
    text += section("Basis set for Au", "          1      1\n", STARS)
    return text + "".join(configuration(number, atoms) for number, atoms in enumerate(frames, 1))


def steps_of(folder, text):
    return steps(write_files(folder, {"ML_AB": text}))


@pytest.mark.parametrize("name", ["ML_AB", "ML_ABN", "ML_AB_300K", "collected.txt"])
def test_energy_forces_stress_and_cell(tmp_path, name):
    assert_same(read(write_files(tmp_path, {name: ml_ab(FRAMES)}), energy_unit="Hartree"), FRAMES)


def test_configurations_may_have_different_elements(tmp_path):
    found = steps_of(tmp_path, ml_ab(FRAMES[:2]).replace("Au      1", "Ag      1", 1))
    assert [step.numbers.tolist() for step in found] == [[47, 29, 29, 29], [79, 29, 29, 29]]


@pytest.mark.parametrize(
    ("names", "masses", "elements"),
    [
        (("S1", "S2"), "28.085 28.085", [14, 14]),
        (("S1", "S2"), "32.066 28.085", [16, 14]),
        (("Sa", "Sb"), "28.085 28.085", [14, 14]),
        (("C1", "C2"), "58.933 12.011", [27, 6]),
        (("H1", "H2"), "4.0 2.014", [1, 1]),  # made heavier, for a longer time step
        (("Si", "Sb"), "121.75 28.085", [14, 51]),  # in the wrong order
    ],
)
def test_a_type_whose_name_was_cut_goes_by_its_mass(tmp_path, names, masses, elements):
    text = ml_ab(FRAMES).replace("Au", names[0]).replace("Cu", names[1])
    text = text.replace(f"{STARS}     Basis", section("Atomic mass", f"  {masses}\n", STARS) + f"{STARS}     Basis")
    assert [step.numbers[:2].tolist() for step in steps_of(tmp_path, text)] == [elements] * 3


@pytest.mark.parametrize("row", ["0.0 0.0 0.0\n", "\n"])
def test_a_stress_of_zeros_or_blanks_is_none(tmp_path, row):
    text = ml_ab(FRAMES[:2])
    for heading in ("XX YY ZZ", "XY YZ ZX"):
        start, *parts = text.split(f"{heading}\n{RULE}")
        text = f"{heading}\n{RULE}{row}".join([start, *(part.partition("\n")[2] for part in parts)])
    assert [list(step.info) for step in steps_of(tmp_path, text)] == 2 * [["energy"]]


def test_the_last_line_need_not_be_ended_if_its_number_is_whole(tmp_path):
    assert_same(read(write_files(tmp_path, {"ML_AB": ml_ab(FRAMES)[:-1]})), FRAMES)
    with pytest.raises(UnfinishedStep):
        steps_of(tmp_path, ml_ab(FRAMES)[:-5])


@pytest.mark.parametrize("lost", [90, 400, 1500])
def test_a_cut_off_last_configuration_is_refused_or_skipped(tmp_path, lost):
    (tmp_path / "ML_ABN").write_text(ml_ab(FRAMES)[:-lost])
    assert refusal(tmp_path).startswith("ML_ABN frame 2: the output is truncated")
    assert_same(read(tmp_path, skip_invalid=True), FRAMES[:2])


def test_a_file_that_is_cut_between_two_configurations_is_warned_of(tmp_path):
    *frames, missing = steps_of(tmp_path, ml_ab(FRAMES).removesuffix(configuration(3, FRAMES[2])))
    assert len(frames) == 2
    assert "counts more configurations" in missing.reason


def test_counts_that_do_not_fit_the_positions_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"line \d+: .* 4 rows of positions, and not 5"):
        steps_of(tmp_path, ml_ab(FRAMES).replace("Cu      3", "Cu      4"))


def test_other_ways_of_saving(tmp_path):
    check_ways_of_saving(tmp_path, {"ML_AB": ml_ab(FRAMES)})


def test_damage(tmp_path):
    check_damage(tmp_path, {"ML_AB": ml_ab(FRAMES[:2])})
