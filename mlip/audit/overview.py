"""Summarise a dataset, for a run's log and for `mlip inspect`."""

from mlip.audit.summary import (
    conventions_followed,
    heads_in_brief,
    left_out_dipoles,
    references_in_brief,
    scarce_elements,
    shared_formulas,
    states_in_brief,
    unvalidated_types,
    weightless_frames,
)
from mlip.core.quantities import LABELS
from mlip.core.text import FEW_ELEMENTS, symbols
from mlip.data.dataset import Dataset


def summary_lines(dataset: Dataset) -> list[str]:
    """Return a few lines on the sets, labels, heads, states and reference energies, and on what is scarce."""
    train, statistics, keys = dataset.train, dataset.statistics, dataset.keys
    sets = ", ".join(f"{name} {len(frames):,}" for name, frames in dataset.named().items())
    labels = []
    for label in LABELS:
        origins = [f"{key} (a virial)" if form.is_virial else key for form in label.forms for key in keys[form.name]]
        count = train.has(label.name).sum()
        if origins or not label.is_optional:
            labels.append(f"{label.name} on {count:,} from {' and '.join(origins)}" if origins else f"no {label.name}")
    lines = [
        f"Frames: {sets}; on average {statistics.mean_atoms:.1f} atoms with {statistics.mean_neighbors:.1f} neighbours",
        f"Training labels: {', '.join(labels)}; read as {', '.join(keys['energy_unit'] + keys['length_unit'])}",
    ]
    lines += [*heads_in_brief(train, dataset.valid, dataset.config), *states_in_brief(train, keys)]
    if any("free" in key.lower() for key in keys["energy"]):
        lines.append("The free energy is used, since the forces are its gradient; data.energy_key picks another key")
    if statistics.energy_residual_rms is not None:
        for head, references in statistics.references.items():
            whose = f" of {train.heads[head][:50]}" if len(train.heads) > 1 else ""
            lines.append(f"Reference energies{whose}, eV: {references_in_brief(references)}")
        lines[-1] += f"; residual {1000 * statistics.energy_residual_rms:.1f} meV/atom"
    if len(statistics.elements) > FEW_ELEMENTS:
        lines.append(f"{len(statistics.elements)} elements in training: {symbols(statistics.elements)}")
    return [
        *lines,
        *conventions_followed(train),
        *dataset.notes,
        *left_out_dipoles(train),
        *weightless_frames(dataset.named().values()),
        *scarce_elements(train),
        *shared_formulas(train, dataset.valid, _how_to_hold_out_formulas(dataset)),
        *unvalidated_types(train, dataset.valid),
    ]


def _how_to_hold_out_formulas(dataset: Dataset) -> str:
    if any(source.role == "valid" for source in dataset.sources) and len(dataset.sources) > 1:
        return "to measure those, put other formulas in the validation files"
    if dataset.config.group_by == "formula":
        return "the split followed the frames' own key named formula"
    if dataset.config.group_by == "auto":
        return "the largest formulas, and those that a config_type needs, were kept in training"
    return "data.group_by=formula holds out whole formulas"
