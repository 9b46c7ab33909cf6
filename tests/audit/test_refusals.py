"""Data that would give a wrong result is mended or refused, and a refusal's overrides give the clean data."""

import json

import ase.io
import numpy as np
import pytest
from ase import units
from ase.build import bulk
from ase.constraints import FixAtoms
from hypothesis import given, settings
from hypothesis import strategies as st

import mlip
from mlip.audit.plausibility import linear
from mlip.audit.summary import summary_lines
from mlip.cli.main import main
from mlip.config.overrides import compose
from mlip.config.schema import DataConfig
from mlip.core.errors import UserError
from mlip.core.findings import Level
from mlip.data.cache.build import open_cache
from mlip.data.frames import Frames
from mlip.preparation.prepare import load_dataset, prepare
from mlip.readers.discovery.files import find_sources
from mlip.readers.sources import sources_in_memory
from tests.audit.spoiling import MISTAKES, PUBLIC, as_settings, changed, differences, needs_public_sets, pasted
from tests.data.samples import CUTOFF, config, crystals, labelled, load, molecules, read, refusal, warnings_of, write
from tests.paths import CASES, SHIPPED
from tests.samples import TINY, train, weights

SOUND = {name: ase.io.read(SHIPPED / name / "train.xyz", ":80") for name in ("copper_gold", "methanol")}


def mended(path, **settings):
    """The data as it reads once the refusal's last line is added to the command."""
    return load(path, **settings | as_settings(pasted(refusal(path, **settings))))


@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(list(SOUND)), st.sampled_from(list(MISTAKES)), st.sampled_from(["all", "file", "config_type"]))
def test_a_spoilt_set_is_refused_and_its_overrides_give_the_sound_one(name, mistake, extent):
    name = "copper_gold" if MISTAKES[mistake].needs_stress or extent == "config_type" else name
    if mistake == "only the energy in Hartree" and extent != "all":  # an alloy's few like frames may not prove that
        name, extent = "methanol", "file"
    clean = {"a": SOUND[name][:50], "b": SOUND[name][50:]}

    def saved(file, atoms):
        is_spoilt = {"all": True, "file": file == "b", "config_type": atoms.info.get("config_type") == "alloy"}[extent]
        return MISTAKES[mistake].made_in(atoms) if is_spoilt else atoms

    spoilt = {file: [saved(file, atoms) for atoms in frames] for file, frames in clean.items()}
    with pytest.raises(UserError) as caught:
        load_dataset(DataConfig(), 5.0, structures=spoilt)
    after = load_dataset(DataConfig(**as_settings(pasted(str(caught.value)))), 5.0, structures=spoilt)
    assert differences(after.frames, Frames(open_cache(sources_in_memory(clean), DataConfig(), 5.0))) == []
    assert warnings_of(after) == []


@pytest.mark.slow
def test_the_command_exits_with_overrides_that_train_the_clean_datas_model(tmp_path, capsys):
    frames, mistake = SOUND["copper_gold"][:40], MISTAKES["VASP's order, sign and unit"]
    clean, spoilt = write(tmp_path / "a.xyz", frames), write(tmp_path / "b.xyz", list(map(mistake.made_in, frames)))
    budget = ["trainer.max_steps=2", "trainer.precision=float64", "optimizer=adamw"]
    assert train(spoilt, tmp_path / "run", *budget) == 2
    assert not (tmp_path / "run/model.safetensors").exists()
    overrides = pasted(capsys.readouterr().err)
    assert train(spoilt, tmp_path / "run", *budget, *overrides) == train(clean, tmp_path / "clean", *budget) == 0
    for name, tensor in weights(tmp_path / "clean").items():
        np.testing.assert_allclose(weights(tmp_path / "run")[name], tensor, atol=1e-6)
    assert json.loads((tmp_path / "run/verdict.json").read_text())["checks"]["labels"]["level"] == "pass"


@pytest.mark.slow
@needs_public_sets
@pytest.mark.parametrize("name", ["molybdenum", "silicon"])
@pytest.mark.parametrize("kinds", [{"Elastic"}, {"AIMD-NVT", "Vacancy"}, {"AIMD-NVT", "Vacancy", "Elastic", "Surface"}])
def test_swapped_stresses_in_some_kinds_of_a_real_crystal(tmp_path, name, kinds):
    for file in ("train.xyz", "test.xyz"):
        frames, swap = ase.io.read(PUBLIC / name / file, ":"), MISTAKES["yz and xz swapped"].made_in
        write(tmp_path / file, [swap(one) if one.info["config_type"] in kinds else one for one in frames])
    clean = Frames(open_cache(find_sources(str(PUBLIC / name))[0], DataConfig(), CUTOFF))
    assert differences(mended(tmp_path).frames, clean) == []


def test_a_correction_to_another_method_can_be_accepted_and_stays_on_record(tmp_path):
    path = write(tmp_path / "a.xyz", changed(SOUND["methanol"], energy=0.03, forces=0.03))
    assert "'data.accept=[forces_unit]' lets it pass" in refusal(path)
    (finding,) = (dataset := load(path, accept=["forces_unit"])).findings
    assert (finding.level, finding.name) == (Level.NOTE, "forces_unit")
    assert dataset.frames.column("energy")[0] == pytest.approx(0.03 * SOUND["methanol"][0].get_potential_energy())


def test_weak_evidence_is_a_warning_that_reaches_the_verdict(tmp_path):
    path = write(tmp_path / "a.xyz", changed(SOUND["methanol"][:30], energy=0.125, forces=0.125))
    assert train(path, tmp_path / "run", "trainer.max_steps=1") == 0
    labels = json.loads((tmp_path / "run/verdict.json").read_text())["checks"]["labels"]
    assert labels["level"] == "caution" and "softer than is usual" in labels["text"]


def test_so_does_weak_evidence_against_the_frames_of_an_evaluation(tmp_path):
    model = mlip.train(SOUND["methanol"][:20], *TINY, "trainer.max_steps=1", f"run_dir={tmp_path}")
    findings = mlip.evaluate(model, changed(SOUND["methanol"][:30], energy=0.125, forces=0.125)).findings
    assert [level for level, text in findings if "softer than is usual" in text] == ["caution"]
    with pytest.raises(UserError, match=r"data\.energy_unit=kcal/mol$"):
        mlip.evaluate(model, list(map(MISTAKES["kcal/mol"].made_in, SOUND["methanol"])))


@pytest.mark.parametrize("mistake", ["Hartree and Å", "kcal/mol", "kJ/mol"])
def test_the_energy_of_all_electrons_shows_its_unit_in_a_single_frame(tmp_path, mistake):
    dataset = mended(write(tmp_path / "a.xyz", MISTAKES[mistake].made_in(SOUND["methanol"][0])))
    assert differences(dataset.frames, read(write(tmp_path / "b.xyz", SOUND["methanol"][0]))) == []


def test_a_wrong_setting_is_taken_back(tmp_path):
    write(tmp_path / "a.xyz", list(map(MISTAKES["kcal/mol"].made_in, SOUND["methanol"][:40])))
    write(tmp_path / "b.xyz", SOUND["methanol"][40:])
    clean = read(write(tmp_path.parent / f"{tmp_path.name}.xyz", SOUND["methanol"]))
    assert differences(mended(tmp_path, energy_unit="kcal/mol").frames, clean) == []


@pytest.mark.parametrize("name", ["run 1/α, β.xyz", "a@b:c.xyz", "[1]~{2}=3%20.xyz"])
def test_any_name_can_be_pasted(tmp_path, name):
    write(tmp_path / name, changed(SOUND["methanol"][:30], forces=-1))
    write(tmp_path / "other.xyz", SOUND["methanol"][30:])
    dataset = mended(tmp_path)
    assert len(dataset.config.forces_sign) == 1 and warnings_of(dataset) == []


@pytest.mark.parametrize(
    ("setting", "signs"),
    [
        ("-1", [-1, -1, -1, -1]),
        ("{hot:-1}", [1, -1, 1, -1]),
        ("{old:-1}", [1, 1, -1, -1]),
        ("{*/b.xyz:-1}", [1, 1, -1, -1]),
        ("{a.xyz@hot:-1}", [1, -1, 1, 1]),
        ("{a.xyz@hot:1,*:-1}", [-1, 1, -1, -1]),
    ],
)
def test_a_setting_for_some_files_or_config_types(tmp_path, setting, signs):
    frames = crystals(4)
    for atoms, kind in zip(frames, ["cold", "hot"] * 2, strict=True):
        atoms.info["config_type"] = kind
    write(tmp_path / "a.xyz", frames[:2])
    write(tmp_path / "old/b.xyz", frames[2:])
    stresses = load(tmp_path, **as_settings([f"data.stress_sign={setting}"])).frames.column("stress")
    np.testing.assert_allclose(stresses, np.array(signs)[:, None] * [one.get_stress() for one in frames])


def test_a_scope_or_a_value_that_cannot_be_meant_is_refused(tmp_path):
    message = refusal(write(tmp_path / "a.xyz", crystals()), forces_sign={"b.xyz": -1})
    assert message == "data.forces_sign: no file, folder or config_type is named b.xyz; there are a.xyz"
    for word in ("data.forces_sign=2", "data.forces_sign={a:{b:1}}", "data.stress_order=[xx,xx,zz,yz,xz,xy]"):
        with pytest.raises(UserError, match="is not possible; allowed"):
            compose([word])


def test_gradients_and_other_units_in_a_format_that_should_fix_its_own(tmp_path):
    h5py, frames = pytest.importorskip("h5py"), SOUND["methanol"]
    for name, scale, sign in (("comp6.h5", units.Hartree, -1), ("in_ev.h5", 1, 1)):
        with h5py.File(tmp_path / name, "w") as file:
            file["CH4O/species"] = np.array(frames[0].get_chemical_symbols(), "S2")
            file["CH4O/coordinates"] = [one.positions for one in frames]
            file["CH4O/energies"] = [one.get_potential_energy() / scale for one in frames]
            file["CH4O/forces"] = [sign * one.get_forces() / scale for one in frames]
        assert differences(mended(tmp_path / name).frames, read(write(tmp_path / "a.xyz", frames))) == []


def test_an_n2p2_file_in_ev_and_angstrom(capsys):
    assert main(["inspect", "--datadir", str(path := CASES / "n2p2_ev_angstrom"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["total"]["frames"], report["total"]["elements"]) == (3, ["S", "Cu"])
    assert "data.length_unit=Angstrom data.energy_unit=eV" in report["warnings"][0]
    assert mended(path).frames.column("energy").mean() == pytest.approx(-12.02)


def test_lone_atoms_with_another_energy_zero(tmp_path):
    bonded = [one for one in ase.io.read(CASES / "e0_other_zero.xyz", ":") if len(one) > 1]
    dataset, clean = mended(CASES / "e0_other_zero.xyz"), load(write(tmp_path / "a.xyz", bonded))
    assert dataset.fingerprint == clean.fingerprint
    assert dataset.statistics.references[0].energies == pytest.approx(clean.statistics.references[0].energies)


def test_a_setting_that_contradicts_a_header(tmp_path):
    frames = molecules(6)
    write(tmp_path / "kcal.xyz", list(map(MISTAKES["kcal/mol"].made_in, frames[:3])))
    named = list(map(MISTAKES["Hartree and Å"].made_in, frames[3:]))
    for atoms in named:
        atoms.info["energy_unit"] = "Ha"
    write(tmp_path / "named.xyz", named)
    assert "named.xyz: the header says energy_unit=Ha, which data.energy" in refusal(tmp_path, energy_unit="kcal/mol")
    energies = mended(tmp_path, energy_unit="kcal/mol").frames.column("energy")
    assert energies == pytest.approx([one.get_potential_energy() for one in frames])


def test_outputs_of_two_functionals_get_a_head_each(tmp_path):
    text = (CASES / "vasp_nwrite0/OUTCAR").read_text()
    for name, line in (("pbe", "   GGA     =    PE\n"), ("r2scan", "   GGA     =    PE\n   METAGGA = R2SCAN\n")):
        (tmp_path / name).mkdir()
        first, rest = text.split("\n", 1)
        rest = rest.replace("-10.", "-11.") if name == "pbe" else rest
        (tmp_path / name / "OUTCAR").write_text(f"{first}\n{line}{rest}")
    assert "PBE (pbe/OUTCAR), r2SCAN (r2scan/OUTCAR)" in refusal(tmp_path)
    assert mended(tmp_path).conditions.heads == ("PBE", "r2SCAN")
    assert load(tmp_path, head_by="folder").conditions.heads == ("pbe", "r2scan")


def with_spins(*spins):
    frames = molecules(2 * len(spins))
    for atoms, spin in zip(frames, spins * 2, strict=True):
        atoms.info["spin"] = spin
    return frames


def test_a_spin_of_zero_counts_unpaired_electrons(tmp_path):
    dataset = load(write(tmp_path / "a.xyz", with_spins(0)))
    assert dataset.frames.column("spin").tolist() == [1, 1]
    assert "Read spin=0 as a singlet in 2 frames" in summary_lines(dataset)
    assert mended(write(tmp_path / "b.xyz", with_spins(0, 2))).frames.column("spin").tolist() == [1, 3, 1, 3]


def test_a_cutoff_that_leaves_atoms_with_forces_alone(tmp_path):
    path = write(tmp_path / "a.xyz", crystals())
    with pytest.raises(UserError, match="no neighbour within the cutoff of 2 Å") as caught:
        load_dataset(config(path, {}), 2.0)
    cutoff = compose(pasted(str(caught.value))).values["model.cutoff"]
    assert load_dataset(config(path, {}), cutoff).statistics.mean_neighbors >= 12


@pytest.mark.parametrize("is_marked", [True, False])
def test_zeros_on_fixed_atoms_are_masked_and_true_forces_on_them_are_not(tmp_path, is_marked):
    frames = crystals(4)
    for index, atoms in enumerate(frames):
        atoms.calc.results["forces"][0] *= index % 2
        atoms.set_constraint(FixAtoms([0]) if is_marked else None)
    dataset = load(write(tmp_path / "a.xyz", frames))
    assert dataset.frames.batch(range(4)).masked.nonzero().ravel().tolist() == [0, 8]
    assert "Masked the zeros that stand for the forces on 2 fixed atoms in 2 frames" in summary_lines(dataset)
    assert load(tmp_path / "a.xyz", accept=["fixed_zeros"]).frames.batch([0]).masked is None


def test_a_stress_of_exactly_zero_is_masked(tmp_path):
    dataset = load(write(tmp_path / "a.xyz", [*changed(crystals(3), stress=0), *crystals(1, seed=1)]))
    assert dataset.frames.batch(range(4)).has["stress"].tolist() == [False, False, False, True]
    assert "Masked a stress of exactly zero in 3 frames" in summary_lines(dataset)


def test_the_linear_potentials_forces_and_stress_are_the_derivatives_of_its_energy(tmp_path):
    atoms, step = bulk("CuAu", "rocksalt", a=5.0).repeat((2, 1, 1)), 1e-5
    atoms.rattle(0.1, seed=0)
    moved, strained = atoms.copy(), atoms.copy()
    moved.positions[1, 2] += step
    strained.set_cell(atoms.cell @ (np.eye(3) + step * np.eye(3)[[1, 0, 2]] * [1, 1, 0] / 2), scale_atoms=True)
    structures = {"a": [labelled(one, energy=0.0) for one in (atoms, moved, strained)]}
    frames = prepare(DataConfig(), 5.0, structures).frames
    terms = linear.terms_of(frames, linear.species_of(frames))
    slopes = (terms.energy[1:] - terms.energy[0]) / step
    np.testing.assert_allclose(slopes[0], -terms.forces[1, 2], atol=1e-3 * np.abs(slopes[0]).max())
    np.testing.assert_allclose(slopes[1], terms.stress[0, 5] * atoms.get_volume(), atol=3e-3 * np.abs(slopes[1]).max())


def test_energies_by_atom_can_be_named_as_the_energy(tmp_path):
    path = tmp_path / "a.xyz"
    path.write_text("2\nProperties=species:S:1:pos:R:3:energies:R:1\nSi 0 0 0 -1\nSi 1 1 1.5 -2.5\n")
    assert "The keys present are energies; name the labels with data.energy_key" in refusal(path)
    assert read(path, energy_key="energies").column("energy").tolist() == [-3.5]
