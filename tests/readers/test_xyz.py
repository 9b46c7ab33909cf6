import bz2
import gzip
import lzma
import re

import numpy as np
import pytest
from ase import Atoms, units
from ase.constraints import FixAtoms
from ase.stress import voigt_6_to_full_3x3_stress

from tests.data.samples import assert_same, crystals, labelled, molecules, read, refusal, write

FRAMES = crystals(2) + molecules(1)


@pytest.fixture
def clean(tmp_path):
    return write(tmp_path / "clean" / "a.xyz", FRAMES).read_bytes()


MESSES = {
    "clean": lambda data: data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "CR": lambda data: data.replace(b"\n", b"\r"),
    "byte-order mark": lambda data: b"\xef\xbb\xbf" + data,
    "byte-order marks of joined files": lambda data: re.sub(rb"(?m)^(\d)$", b"\xef\xbb\xbf\\1", data),
    "UTF-16": lambda data: data.decode().encode("utf-16"),
    "tabs": lambda data: re.sub(rb" +", b"\t", data),
    "blank lines": lambda data: re.sub(rb"(?m)^(\d)$", rb"\n  \n \1 ", data) + b"\n\n",
    "no final newline": lambda data: data.rstrip(),
    "Latin-1 comment": lambda data: data.replace(b" pbc", b' note="caf\xe9 \xc5" \x85 it\'s pbc'),
    "a label inside a quoted comment": lambda data: data.replace(b" pbc", b' note="was \\"a\\" energy=3" pbc'),
    "empty value": lambda data: data.replace(b" energy", b" note= energy"),
    "spaces round the equals sign": lambda data: data.replace(b"=", b" = "),
    "unquoted flags": lambda data: re.sub(rb'pbc="(.*?)"', rb"pbc=\1", data),
    "lower case": lambda data: data.lower(),
    "upper case": lambda data: data.upper(),
    "atomic numbers": lambda data: data.replace(b"Au", b"79").replace(b"Cu", b"29"),
    "Fortran exponents": lambda data: re.sub(rb"(\.\d{8})(\s)", rb"\1D+00\2", data),
    "gzip under a plain name": gzip.compress,
}


@pytest.mark.parametrize("mess", MESSES.values(), ids=MESSES)
def test_a_messy_file_reads_as_the_clean_one(tmp_path, clean, mess):
    (tmp_path / "a.xyz").write_bytes(mess(clean))
    assert_same(read(tmp_path / "a.xyz"), FRAMES)


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("A.XYZ", bytes),
        ("my données, T=300@a.ExtXYZ", bytes),
        ("a.xyz.gz", gzip.compress),
        ("a.extxyz.BZ2", bz2.compress),
        ("a.xyz.xz", lzma.compress),
    ],
)
def test_names_and_compression(tmp_path, clean, name, compress):
    folder = tmp_path / "été, run=1 [b]"
    folder.mkdir()
    (folder / name).write_bytes(compress(clean))
    assert_same(read(folder), FRAMES)


DAMAGE = {
    "last line gone": (lambda data: data[: data.rindex(b"H ")], "frame 2: the frame ends after 5 of its 6 atoms"),
    "last column gone": (lambda data: data[:-15], "frame 2: the line of atom 5 has 6 columns"),
    "last digits gone": (lambda data: data[:-5], "frame 2: the file ends in the middle of a number"),
    "only a count": (lambda data: data + b"4\n", "frame 3: the frame ends after 0"),
    "count too low": (lambda data: b"3" + data[1:], "frame 1: expected the number of atoms"),
    "count too high": (lambda data: b"5" + data[1:], "frame 0: the line of atom 4 has 1 columns"),
    "text for a number": (
        lambda data: re.sub(rb"(?m)^(O +)\S+", rb"\1****", data),
        "frame 2: atom 1 has '****' in pos",
    ),
    "text for the energy": (lambda data: data.replace(b"energy=", b"energy=x"), "frame 0: energy must be one number"),
    "decimal comma": (lambda data: data.replace(b"=-13.", b"=-13,"), "frame 0: energy must be one number"),
    "no such element": (lambda data: data.replace(b"\nO ", b"\nQ "), "frame 2: atom 1 is 'Q'"),
    "undeclared columns": (lambda data: data.replace(b":forces:R:3", b""), "frame 0: the line of atom 0 has 7 columns"),
    "short lattice": (lambda data: re.sub(rb'(Lattice=")\S+', rb"\1", data), "frame 0: Lattice must be nine"),
    "open quote": (lambda data: data.replace(b'"F F F"', b'"F F F'), "frame 2: the quote after pbc="),
    "key twice": (lambda data: data.replace(b" pbc", b" energy=1 pbc"), "frame 0: the key energy is given twice"),
    "empty": (lambda data: b" \n", "frame 0: the file is empty"),
    "cut gzip": (lambda data: gzip.compress(data)[:-30], "frame 2: the file cannot be read"),
    "huge count": (lambda data: b"1000000000" + data[1:], "frame 0: the header claims 1000000000 atoms; the limit"),
    "huge line": (lambda data: b"4\n" + b"x" * 3_000_000, "frame 0: a line is beyond the limit of 1,000,000"),
    "thin cell": (
        lambda data: re.sub(rb'Lattice=".*?"', b'Lattice="4 0 0 0 4 0 0 0 0.001"', data),
        "frame 0: the cell is 0.001 Å thin, under the limit",
    ),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_refused_by_file_and_frame(tmp_path, clean, damage, message):
    (tmp_path / "a.xyz").write_bytes(damage(clean))
    assert refusal(tmp_path / "a.xyz").startswith(f"a.xyz {message}")


def test_fixed_atoms_keep_their_raw_forces(tmp_path):
    frames = crystals(1)
    frames[0].set_constraint(FixAtoms([0, 1]))
    frames = [labelled(frames[0], **frames[0].calc.results)]
    assert "move_mask" in write(tmp_path / "a.xyz", frames).read_text()
    assert not frames[0].get_forces()[0].any()
    assert_same(read(tmp_path), frames)


def test_scalar_info_comes_back_without_the_labels(tmp_path):
    frames = crystals(1)
    frames[0].info = {"config_type": "hot bulk", "step": 12, "kelvin": 300.5, "relaxed": False, "dipole_x": [1, 2]}
    frames = read(write(tmp_path / "a.xyz", frames))
    assert frames.atoms(0).info == {"config_type": "hot bulk", "step": 12, "kelvin": 300.5, "relaxed": False}
    assert (frames.config_type(0), frames.origin(0)) == ("hot bulk", "a.xyz frame 0")


def random_frame(random):
    count, pbc = random.integers(1, 6), random.random(3) < 0.6
    positions = 2.0 * np.arange(count)[:, None] + random.normal(0, 0.2, (count, 3))
    atoms = Atoms(random.integers(1, 100, count), positions, cell=random.normal(0, 1, (3, 3)) + 11 * np.eye(3), pbc=pbc)
    results = {"energy": random.normal(-1e4, 1), "forces": random.normal(size=(count, 3))}
    results |= {"stress": random.normal(0, 0.01, 6)} if pbc.any() else {}
    return labelled(atoms, **{label: value for label, value in results.items() if random.random() < 0.8})


def spelled(atoms, random, ev, angstrom):
    """Return the frame in a random one of the spellings that the reader accepts."""

    def pick(*options):
        return options[random.integers(len(options))]

    def words(values):
        return list(map(pick(repr, "{:.16e}".format, "{:+.16E}".format), np.ravel(values).tolist()))

    def array(items):
        return pick('"{}"', "'{}'", "{{{}}}").format(" ".join(items)) if pick(0, 1) else f"[{', '.join(items)}]"

    results = atoms.calc.results
    info = {pick("Lattice", "lattice"): array(words(atoms.cell.array / angstrom))}
    if pick(0, 1) or not atoms.pbc.all():
        info["pbc"] = array([pick("T", "True", "true") if flag else pick("F", "FALSE") for flag in atoms.pbc])
    if "energy" in results:
        key = pick("energy", "Energy", "REF_energy", "dft_energy", "free_energy", "TotEnergy")
        info[key] = pick("{}", '"{}"').format(*words(results["energy"] / ev))
    if "stress" in results:
        tensor = pick(results["stress"], voigt_6_to_full_3x3_stress(results["stress"]))
        key = pick("stress", "REF_stress", "virial", "Virial", "dft_virials")
        info[key] = array(words(tensor / ev * (angstrom**3 if "stress" in key else -atoms.get_volume())))

    columns = [("pos:R:3", atoms.positions / angstrom), ("velocity:R:3", random.normal(size=(len(atoms), 3)))]
    if "forces" in results:
        columns.append((pick("forces", "force", "REF_forces", "Forces") + ":R:3", results["forces"] / ev * angstrom))
    columns = [(name, [" ".join(words(row)) for row in values]) for name, values in columns]
    columns.append(pick(("species:S:1", map(pick(str, str.lower), atoms.symbols)), ("Z:I:1", map(str, atoms.numbers))))
    names, cells = zip(*(columns[index] for index in random.permutation(len(columns))), strict=True)
    info[pick("Properties", "properties")] = ":".join(names)
    comment = " ".join(random.permutation([key + pick("=", " = ") + value for key, value in info.items()]))
    lines = [str(len(atoms)), comment, *(pick(" ", "\t").join(row) for row in zip(*cells, strict=True))]
    return pick("\n", "\r\n").join([*lines, *pick([""], ["", ""])])


@pytest.mark.parametrize("seed", range(8))
def test_frames_in_any_spelling_read_back_the_same(tmp_path, seed):
    random = np.random.default_rng(seed)
    energy_unit, ev = [("eV", 1), ("KCAL/MOL", 0.0433641039), ("kJ/mol", 0.0103642696), ("hartree", 27.211386)][
        seed % 4
    ]
    exact = {"ev": 1, "kcal/mol": units.kcal / units.mol, "kj/mol": units.kJ / units.mol, "hartree": units.Hartree}
    assert exact[energy_unit.lower()] == pytest.approx(ev, rel=1e-7)
    length_unit, angstrom = [("Angstrom", 1), ("bohr", units.Bohr)][seed // 4]
    frames = [random_frame(random) for _ in range(25)]
    text = "".join(spelled(atoms, random, exact[energy_unit.lower()], angstrom) for atoms in frames)
    (tmp_path / "a.xyz").write_bytes(text.encode())
    assert_same(read(tmp_path, energy_unit=energy_unit, length_unit=length_unit), frames, 1e-9)
