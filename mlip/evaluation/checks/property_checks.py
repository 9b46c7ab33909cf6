"""Turn the computed properties of a crystal or a molecule into findings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mlip.core.errors import UserError
from mlip.core.findings import Finding, Level
from mlip.core.text import Table, counted
from mlip.evaluation.plots import Chart
from mlip.evaluation.properties.crystal import Crystal, at_rest
from mlip.evaluation.properties.defects import surface_values, vacancy_value
from mlip.evaluation.properties.elastic import elastic_tensor, elastic_values, is_stable
from mlip.evaluation.properties.matching import Match, match_bulk
from mlip.evaluation.properties.phonons import Dispersion, Phonons
from mlip.evaluation.properties.probe import BlewUp, Probe, Unfinished
from mlip.evaluation.properties.samples import Sample, Value
from mlip.evaluation.properties.shapes import has_vacuum
from mlip.evaluation.properties.vibrations import minimum, vibration_values
from mlip.evaluation.verdict import cut_short

SOFT_PHONON, SOFT_VIBRATION = -0.2, -50.0  # THz and cm⁻¹: a mode is imaginary below this, and merely soft above
ERROR_LIMIT = 0.2  # the allowed error, as a share of the data's value
SMALL_ERRORS = {"GPa": 10.0, "THz": 0.5, "eV": 0.2, "J/m²": 0.1, "cm⁻¹": 50.0}  # errors that are always allowed
DIGITS = {"GPa": 1, "cm⁻¹": 0, "Å": 3, "eV/atom": 3}  # decimals by unit; other units get 2
CONFIRMING_FRAMES = 3  # so many frames show that a crystal exists, and is not the chance symmetry of one frame
NAMED = 9  # the most values that a sentence lists

MISHAPS = (Unfinished, BlewUp, UserError)  # the neighbour search refuses a cell that has collapsed

Result = tuple[Finding, list[Chart]]


@dataclass(frozen=True)
class Solid:
    """A solid is a relaxed crystal, with the frames of the data that are related to it."""

    crystal: Crystal
    samples: Sequence[Sample]
    matches: Sequence[Match]

    def unstable(self, text: str, values: Sequence[Value], data_agrees: bool = False) -> Finding:
        text = f"The crystal is unstable: {text}."
        if data_agrees:
            return Finding(Level.CAUTION, f"{text} The data suggests that the real one is too.", values)
        if len(self.matches) < CONFIRMING_FRAMES:
            return Finding(Level.CAUTION, f"{text} Few frames have this crystal, so the real one may be too.", values)
        return Finding(Level.FAIL, text, values)


def guarded(subject: str, check: Callable[[], Result]) -> Result:
    try:
        return check()
    except MISHAPS as mishap:
        return of_mishap(mishap, subject), []


def of_mishap(mishap: Exception, subject: str) -> Finding:
    """Return the finding for a calculation of `subject` that did not finish or blew up."""
    if isinstance(mishap, Unfinished):
        return cut_short(Finding(Level.INCOMPLETE, f"No result for {subject}."), str(mishap))
    return Finding(Level.FAIL, f"The structure blew up in the calculation of {subject}.")


def settle(ideal: Crystal, origin: str, samples: Sequence[Sample], probe: Probe) -> tuple[Finding, Solid | None]:
    """Relax the crystal of the frame at `origin`, which is among the `samples`."""
    crystal, matches = at_rest(ideal, probe), []
    for sample in samples:
        probe.check_time()
        if crystal and not has_vacuum(sample.atoms).any() and (match := match_bulk(crystal, sample)):
            matches.append(match)
    if not (crystal and matches):
        text = f"The crystal {ideal.name} of {origin} relaxes to a cell that no frame has"
        return Finding(Level.CAUTION, f"{text}, so it was checked no further."), None
    lengths = crystal.conventional.cell.lengths()
    distinct = [n for n in range(3) if not np.isclose(lengths[n], lengths[:n]).any()]
    values = [Value("abc"[n], "Å", lengths[n]) for n in distinct]
    if resting := next((match for match in matches if match.is_at_rest), None):
        of_data = np.linalg.norm(crystal.conventional.cell @ (np.eye(3) + resting.strain), axis=1)
        source = f"{resting.sample.origin}, which has no stress"
        values = [Value("abc"[n], "Å", lengths[n], of_data[n], source=source) for n in distinct]
    text = f"The crystal of {origin} is {crystal.name}, and relaxes to {listed(values)}."
    return Finding(Level.PASS, text, values), Solid(crystal, samples, matches)


def check_elastic(solid: Solid, probe: Probe) -> Result:
    crystal = solid.crystal
    values = elastic_values(crystal, elastic_tensor(crystal, probe), solid.matches, probe)
    if not is_stable(crystal, [value.model for value in values]):
        corrected = {value.name: value.model - value.error for value in values if value.data is not None}
        data_agrees = len(corrected) == len(values) and not is_stable(crystal, list(corrected.values()))
        data_agrees |= any(corrected.get(f"C{n}{n}", 0) < 0 for n in range(1, 7))  # unstable whatever the rest are
        return solid.unstable(f"some strain lowers its energy, with {listed(values)}", values, data_agrees), []
    return _compared(f"Elastic constants: {listed(values)}.", values), []


def check_phonons(solid: Solid, probe: Probe) -> Result:
    phonons = Phonons(solid.crystal, probe)
    path, mesh = phonons.dispersion(), phonons.exact_wave_vectors()
    special = list(path.labels)
    of_data, frames = phonons.of_data(path.wave_vectors[special], solid.matches)
    wave_vectors = np.concatenate([path.wave_vectors, mesh])
    frequencies = np.concatenate([path.frequencies, phonons.frequencies(mesh)])
    source = f"the model, corrected by its force errors on {counted(frames, 'frame')}"
    values = {"lowest": Value("lowest", "THz", frequencies.min())}
    for index, row in zip(special, of_data, strict=True):
        if len(row) == 3 and path.labels[index] == "Γ":
            continue  # one atom has only its translations there
        name = f"highest at {path.labels[index]}"
        fitted = (row[-1], None, source) if np.isfinite(row[-1]) else ()
        values[name] = Value(name, "THz", path.frequencies[index, -1], *fitted)
    charts = [_dispersion_chart(solid.crystal, path, of_data)]
    if frequencies.min() < SOFT_PHONON:
        index = int(frequencies.min(1).argmin())
        place = path.labels.get(index) or "q = ({:.2f}, {:.2f}, {:.2f})".format(*wave_vectors[index])
        text = f"it has imaginary phonons, of up to {-frequencies.min():.2f}i THz at {place}"
        return solid.unstable(text, list(values.values()), data_agrees=bool((of_data < SOFT_PHONON).any())), charts
    text = f"No phonon is imaginary, and the highest has {frequencies.max():.1f} THz."
    return _compared(text, list(values.values())), charts


def check_vacancy(solid: Solid, probe: Probe) -> Result:
    value = vacancy_value(solid.crystal, solid.matches, probe)
    mean = ", as a mean over the elements" if len(set(solid.crystal.primitive.numbers)) > 1 else ""
    if value.model < 0:
        return solid.unstable(f"a vacancy lowers its energy by {-value.model:.2f} eV{mean}", [value]), []
    return _compared(f"A vacancy costs {value.model:.2f} eV{mean}.", [value]), []


def check_surfaces(solid: Solid, probe: Probe) -> Result:
    values = list(surface_values(solid.crystal, solid.matches, solid.samples, probe))
    if min(value.model for value in values) < 0:
        return solid.unstable(f"cleaving it lowers its energy, with {listed(values)}", values), []
    return _compared(f"Surface energies: {listed(values)}.", values), []


OF_A_CRYSTAL = dict(elastic=check_elastic, phonons=check_phonons, vacancy=check_vacancy, surfaces=check_surfaces)


def check_vibrations(start: Sample, samples: Sequence[Sample], probe: Probe) -> Result:
    values = vibration_values(minimum(start.atoms, probe), samples, probe)
    name, low, high = f"{start.atoms.get_chemical_formula()} of {start.origin}", values[0].model, values[-1].model
    if low < SOFT_VIBRATION:
        return Finding(Level.CAUTION, f"Relaxed, {name} has an imaginary mode of {-low:.0f}i cm⁻¹.", values), []
    span = f"from {low:.0f} to {high:.0f}" if values[1:] else f"at {high:.0f}"
    return _compared(f"Relaxed, {name} vibrates {span} cm⁻¹.", values), []


def _compared(text: str, values: Sequence[Value]) -> Finding:
    def excess(value: Value) -> float:
        return abs(value.error) / max(ERROR_LIMIT * abs(value.data or 0), SMALL_ERRORS[value.unit])

    if excess(worst := max(values, key=excess)) <= 1:
        return Finding(Level.PASS, text, values)
    own = worst.model if worst.model_as_data is None else worst.model_as_data
    both = f"{_number(worst.data, worst.unit)} {worst.unit} and the model {_number(own, worst.unit)}"
    return Finding(Level.CAUTION, f"{text} For “{worst.name}”, the data's frames give {both}.", values)


def listed(values: Sequence[Value]) -> str:
    pairs = ", ".join(f"{value.name} = {_number(value.model, value.unit)}" for value in values[:NAMED])
    return f"{pairs} {values[0].unit}{', and more' if values[NAMED:] else ''}"


def _number(value: float | None, unit: str) -> str:
    digits = DIGITS.get(unit, 2)
    return "-" if value is None else f"{round(value, digits) + 0.0:.{digits}f}"  # the sum turns -0 into 0


def _dispersion_chart(crystal: Crystal, path: Dispersion, of_data: np.ndarray) -> Chart:
    # All branches are one line, with a gap after each.
    curves = [np.column_stack([[*path.distances, np.nan], [*branch, np.nan]]) for branch in path.frequencies.T]
    ticks = [(path.distances[index], name) for index, name in path.labels.items()]
    dots = np.column_stack([np.repeat([at for at, _ in ticks], of_data.shape[1]), of_data.ravel()])
    series = {"model": np.concatenate(curves)} | ({"data": dots} if np.isfinite(of_data).any() else {})
    return Chart(f"Phonons of {crystal.name}", "wave vector", "frequency (THz)", series, "bands", x_ticks=ticks)


def value_table(findings: dict[str, Finding]) -> Table:
    """Tabulate the properties. `findings` are by the name of their check; dimers and dynamics are left out."""
    rows = [
        [check, value.name, value.source, value.unit]
        + [_number(number, value.unit) for number in (value.model, value.data, value.model_as_data)]
        for check, finding in findings.items()
        if check not in ("dimers", "equation_of_state", "cluster", "nve", "heating")
        for value in finding.values
    ]
    texts = [("check", ""), ("property", ""), ("the data's value is from", ""), ("unit", "")]
    return Table("Properties", [*texts, ("model", ""), ("data", ""), ("model", "as data")], rows, len(texts))
