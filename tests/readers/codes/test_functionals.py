"""Test each code's words for a functional. Those of pw.x, CP2K and ABACUS are from their real outputs."""

import pytest

from tests.data.samples import read
from tests.readers.codes.outputs import files_of
from tests.readers.mishaps import raw_frames, write_files
from tests.readers.writers import aims, castep, gaussian, orca
from tests.readers.writers.espresso import espresso
from tests.readers.writers.vasp import FRAMES, OUTPUTS


def functional(folder, files):
    (name,) = {frame.info.get("functional") for frame in raw_frames(write_files(folder, files))}
    return name


@pytest.mark.parametrize("file", OUTPUTS)
@pytest.mark.parametrize(
    ("tags", "name"),
    [
        ({"GGA": "--"}, "PBE"),
        ({"GGA": "Pe", "LDAU": "T", "METAGGA": "None"}, "PBE"),
        ({"GGA": "--", "potentials": ("PAW Au", "PAW Cu")}, "LDA"),
        ({"GGA": "--", "potentials": ("PAW Au_GW", "PAW_PBE Cu")}, "PBE"),
        ({"GGA": "--", "potentials": ("US Au", "US Cu")}, None),
        ({"GGA": "PS"}, "PBEsol"),
        ({"GGA": "LIBXC"}, None),
        ({"GGA": "PE", "METAGGA": "R2scan"}, "r2SCAN"),
        ({"LHFCALC": "T", "AEXX": 0.25, "HFSCREEN": 0.2}, "HSE06"),
        ({"LHFCALC": "T", "AEXX": 0.3, "HFSCREEN": 0}, "PBE-AEXX0.3-HFSCREEN0"),
    ],
)
def test_vasp(tmp_path, file, tags, name):
    assert functional(tmp_path, {file: OUTPUTS[file](FRAMES[:1], **tags)}) == name


def test_each_frame_keeps_its_own_in_the_cache(tmp_path):
    write_files(tmp_path, {"OUTCAR": OUTPUTS["OUTCAR"](FRAMES[:1]) + OUTPUTS["OUTCAR"](FRAMES[1:], METAGGA="R2SCA")})
    frames = read(tmp_path)
    assert [frames.atoms(index).info["functional"] for index in range(3)] == ["PBE", "r2SCAN", "r2SCAN"]


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("= SLA-PW-PBX-PBC", "PBE"),
        ("      =  SLA  PW   PBE  PBE ( 1  4  3  4 0 0)", "PBE"),
        ("= PBESOL\n     DFT-D3 Dispersion Correction (3-body terms):", "PBEsol-D3"),
        ("= PBE\n   TS-vdW initialization", "PBE-TS"),
        ("= VDW-DF2-B86R", None),
    ],
)
def test_espresso(tmp_path, words, name):
    text = espresso(FRAMES).replace("     scf conv", f"     Exchange-correlation{words}\n     scf conv")
    assert functional(tmp_path, {"pw.out": text}) == name


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("PADE:", "LDA"),
        (
            "PBE:\n FUNCTIONAL| revPBE, Yingkay Zhang\n vdW POTENTIAL| Pair Potential\n vdW POTENTIAL| BJ Damping",
            "revPBE-D3BJ",
        ),
        ("MGGA_X_R2SCAN:\n FUNCTIONAL| MGGA_C_R2SCAN:", "r2SCAN"),
        ("BECKE88:\n FUNCTIONAL| LYP:", "BLYP"),
        ("PBE:\n  HFX_INFO| FRACTION:       0.2500000000", "PBE0"),
        ("PBE:\n  HFX_INFO| FRACTION:       0.4000000000", None),
        ("PBE:\n vdW POTENTIAL| Non-local Functional", None),
    ],
)
def test_cp2k(tmp_path, words, name):
    assert functional(tmp_path, {"sp.out": files_of("cp2k/point")["sp.out"].replace("PADE:", words)}) == name


@pytest.mark.parametrize(
    ("settings", "name"),
    [("", None), ("dft_functional default\n", "LDA"), ("dft_functional pbesol\nvdw_method d3_bj\n", "PBEsol-D3BJ")],
)
def test_abacus(tmp_path, settings, name):
    log = files_of("abacus/scf")["running_scf.log"]
    assert functional(tmp_path, {"running_scf.log": log, "INPUT": settings}) == name


@pytest.mark.parametrize(
    ("settings", "name"),
    [("", None), ("  xc  hse06 0.11\n", "HSE06"), ("  vdw_correction_hirshfeld .true.\n  xc  pbe\n", "PBE-TS")],
)
def test_aims(tmp_path, settings, name):
    assert functional(tmp_path, {"aims.out": aims.relaxation(FRAMES, settings=settings)}) == name


@pytest.mark.parametrize(("words", "name"), [("Perdew Burke Ernzerhof", "PBE"), ("PBE for solids (2008)", "PBEsol")])
def test_castep(tmp_path, words, name):
    text = castep.dynamics(FRAMES).replace("|\n", f"|\n using functional     : {words}\n", 1)
    assert functional(tmp_path, {"cu.castep": text}) == name


@pytest.mark.parametrize(
    ("route", "method", "later", "name"),
    [
        ("b3lyp/6-31g(d)", "UB3LYP", "", "B3LYP"),
        ("pbepbe/6-31g(d) EmpiricalDispersion=GD3BJ", "RPBE-PBE", "", "PBE-D3BJ"),
        ("ump2/6-31g(d)", "UHF", gaussian.MP2, "MP2"),
    ],
)
def test_gaussian(tmp_path, route, method, later, name):
    text = gaussian.job(route) + gaussian.structure() + gaussian.scf(method=method) + later + gaussian.END
    assert functional(tmp_path, {"water.log": text}) == name


@pytest.mark.parametrize(
    ("lines", "name"),
    [(["! UKS B3LYP def2-SVP"], "B3LYP"), (["! PBE D3"], "PBE-D3BJ"), (["! PBE", "%method ScalHFX 0.1 end"], None)],
)
def test_orca(tmp_path, lines, name):
    assert functional(tmp_path, {"job.out": orca.header(*lines) + orca.structure() + orca.energy() + orca.END}) == name
