"""Warnings about data that can be read but looks wrong. Each says what was seen."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ase.data import chemical_symbols

from mlip.conditions import DIGITS
from mlip.config.schema import OFF, DataConfig
from mlip.data.cache.frames import Frames
from mlip.data.plausibility.lone_atoms import check_energy_zero
from mlip.data.plausibility.units import check_units
from mlip.data.readers.recognition import PassedOver, own_predictions
from mlip.data.readers.sources import Source
from mlip.data.sampling.groups import kind_identities
from mlip.data.sampling.outliers import Outliers
from mlip.data.sampling.splits import Splits
from mlip.quantities import QUANTITIES
from mlip.text import counted, first_few, printable

SHOWN = 5  # files that a warning names
_LOOKS_LIKE = {"energy": "energ|^e$|^e_?(tot|pot|dft)", "forces": "forc|grad|^f$|frc", "stress": "stress|viri"}


def audit_files(passed_over: dict[str, PassedOver]) -> Iterator[str]:
    """What was not read though it may be frames, and what was there more than once."""
    if doubts := [f"{name}: {why.reason}" for name, why in passed_over.items() if why.may_be_frames]:
        yield f"Passed over {counted(len(doubts), 'path')} that may hold frames. {_first_few(doubts)}"
    if copies := [f"{name} is {why.reason}" for name, why in passed_over.items() if why.is_copy]:
        yield f"Passed over {counted(len(copies), 'duplicate')}, so that the frames count once. {_first_few(copies)}"


def audit_predictions(sources: list[Source], config: DataConfig) -> Iterator[str]:
    """A folder's predictions are read only for want of other data, or by the earlier scan."""
    paths = (Path(source.path) for source in sources if source.format.name == "xyz")
    if Path(config.path).expanduser().is_dir() and (path := next(filter(own_predictions, paths), None)):
        yield f"The data includes {path}, which mlip wrote; if that is not meant, give --datadir the data itself"


def audit_cutoff(frames: Frames, cutoff: float) -> Iterator[str]:
    """A model learns nothing from an atom with no neighbour. An atom alone in a box is meant to have none."""
    is_reference = frames.column("lone") | ((frames.sizes == 1) & (frames.column("volume") > 200))
    frames = frames.select(~is_reference)
    if not len(frames) or 2 * frames.pairs.sum() > 10 * frames.sizes.sum():  # too many pairs to be worth reading
        return
    sample = frames.select(np.linspace(0, len(frames) - 1, min(len(frames), 500)).astype(int))
    pairs = frames.store.gather("pairs", frames.store.table[sample.rows])
    first_atoms = np.cumsum(sample.sizes) - sample.sizes
    paired = np.count_nonzero(np.bincount((pairs + first_atoms.repeat(sample.pairs)[:, None]).ravel()))
    if (share := 1 - paired / sample.sizes.sum()) > 0.5:
        yield (
            f"{share:.0%} of the atoms have no neighbour within the cutoff of {cutoff:g} Å, so a model gives them no "
            "force; raise model.cutoff, or set data.length_unit if the positions are not in Å"
        )


def audit_reading(frames: Frames, keys: dict[str, list[str]]) -> Iterator[str]:
    """Frames that were skipped, and keys that were mixed or left unused."""
    records = frames.store.manifest["sources"]
    if skipped := sum(record["skipped"] for record in records):
        examples = [f"{r['name']} frame {frame}: {why}" for r in records for frame, why in r["examples"]]
        yield f"Skipped {counted(skipped, 'invalid frame')} ({'; '.join(examples[:5])})"
    steps, files = Counter[str](), defaultdict(list)
    for record in records:
        steps.update(record["unused"])
        for reason in record["unused"]:
            files[reason].append(record["name"])
    for reason, count in steps.most_common(2 * SHOWN):
        yield f"Left out {counted(count, 'step')} of {first_few(files[reason], SHOWN)}: {printable(reason)}"
    for name, quantity in QUANTITIES.items():
        if record := next((record for record in records if name in record["unusable"]), None):
            frame, why = record["unusable"][name]
            yield (
                f"No {quantity.noun} was taken from {record['name']} frame {frame} and any like it: {printable(why)}. "
                f"data.{name}_key names the right key, and data.{name}_key={OFF} reads none"
            )
    for label in ("energy", "forces") if len(frames.heads) == 1 else ():
        if len({re.sub("free[_-]?", "", key.lower()) for key in keys[label]}) > 1:
            yield (
                f"Frames give their {label} under different keys ({', '.join(keys[label])}); "
                f"if these are different methods, pick one with data.{label}_key"
            )
    periodic = frames.column("volume").any()
    for label, pattern in _LOOKS_LIKE.items():
        for record in records if periodic or label != "stress" else []:
            used = {entry.split("=")[0].replace("virial", "stress") for entry in record["used"]}
            unused = [key for key in record["present"] if re.search(pattern, key.lower()) and "weight" not in key]
            if label not in used and unused:
                yield (
                    f"{record['name']}: no key was taken for the {label}, though it has {', '.join(unused)[:300]}; "
                    f"if that is the label, name it with data.{label}_key"
                )
                break


def audit_outliers(kept: Outliers, are_tests: bool) -> Iterator[str]:
    """`are_tests` if none of those that were kept is trained or validated on."""
    if count := len(kept.frames):
        shown = "; ".join(f"{origin}: {reason}" for origin, reason in kept.listed(3))
        place, value = ("test frames", "all") if are_tests else ("data", "true")
        yield (
            f"{counted(count, 'outlier')} kept in the {place} ({shown}); "
            f"mlip inspect lists them, and data.drop_outliers={value} leaves them out"
        )


def audit_fixed_atoms(frames: Frames) -> Iterator[str]:
    if not frames.masks_fixed and len(zeroed := frames.select(frames.column("zeroed") & (frames.weights > 0))):
        yield (
            f"The fixed atoms of {counted(len(zeroed), 'frame')}, such as {zeroed.origin(0)}, have forces of exactly "
            "zero, which some tools write in place of the true ones; set data.mask_fixed_atoms=true, or those zeros "
            "are taken as labels"
        )


def audit_states(frames: Frames) -> Iterator[str]:
    """Spins against the electrons, and atomic charges against the total."""
    given = frames.select(frames.has("spin"))
    spins, electrons = given.column("spin"), given.composition() @ np.arange(len(chemical_symbols))
    electrons = electrons - given.column("charge")
    is_molecule = ~given.column("pbc").any(axis=1) & (electrons % 1 == 0)  # a metal's spin need not be whole
    if (is_wrong := (spins < 1) | (is_molecule & (((electrons + spins) % 2 != 1) | (spins > electrons + 1)))).any():
        first = int(is_wrong.argmax())
        yield (
            f"The spin contradicts the electron count in {counted(int(is_wrong.sum()), 'frame')}, such as "
            f"{given.origin(first)}, with {electrons[first]:g} electrons and a multiplicity of {spins[first]:g}. It is "
            "read as 2S+1; if a key counts unpaired electrons, name it with data.unpaired_key. Or is a charge missing?"
        )
    given = frames.select(frames.has("charges"))
    if (is_wrong := np.abs(given.column("charges_sum") - given.column("charge")) > 0.1 + 1e-3 * given.sizes).any():
        first = int(is_wrong.argmax())
        yield (
            f"The atomic charges do not sum to the total charge in {counted(int(is_wrong.sum()), 'frame')}, such as "
            f"{given.origin(first)} ({given.column('charges_sum')[first]:.2f} against "
            f"{given.column('charge')[first]:g}), and a model's always do; give each frame its charge, or set "
            f"data.charges_key={OFF}"
        )


def audit_labels(frames: Frames, sources: list[Source]) -> Iterator[str]:
    """Units and signs, for each of the larger files and for the small ones together."""
    in_doubt = np.array([not source.format.has_own_units for source in sources])
    frames = frames.select(in_doubt[frames.column("source")])
    origin = frames.column("source")
    sizes = np.bincount(origin)
    large = [source for source in np.argsort(-sizes, kind="stable")[:20] if sizes[source] >= 20]
    parts = {frames.store.names[source]: frames.select(origin == source) for source in sorted(large)}
    rest = frames.select(~np.isin(origin, large))
    if len(rest):
        others = np.unique(rest.column("source"))
        parts[frames.store.names[others[0]] + (f" and {len(others) - 1} more" if len(others) > 1 else "")] = rest
    for name, part in parts.items():
        for finding in check_units(part):
            yield f"{name}: {finding}"


def audit_splits(splits: Splits, config: DataConfig) -> Iterator[str]:
    if count := len(splits.unlabelled):
        yield f"Left out {counted(count, 'frame')} with no label, the first being {splits.unlabelled.origin(0)}"
    if config.group_by not in (None, "auto") and config.valid_fraction and not len(splits.valid):
        yield f"data.group_by={config.group_by} leaves too few groups to hold one out for validation"
    if len(splits.valid) and not splits.valid.weights.any():
        yield "Every validation frame has config_weight=0, so nothing can choose the best model; give some a weight"
    for (first, second), shared in shared_frames(splits).items():
        yield (
            f"{first} and {second} share {counted(len(shared), 'frame')}, such as {shared.origin(0)}; "
            f"the errors on {second} will look better than they are"
        )
    lone = splits.isolated.select(splits.isolated.has("energy"))
    kinds = kind_identities(lone, DIGITS) + lone.composition().indices.astype(np.uint64)
    energies = lone.column("energy")
    for kind in np.unique(kinds):
        if (spread := np.ptp(energies[kinds == kind])) > 1e-3:
            origin = lone.origin(int(np.where(kinds == kind, energies, np.inf).argmin()))
            yield f"Lone atoms of one element differ by {spread:.3g} eV; the lowest, {origin}, is the reference"
    for head in np.unique(lone.column("head")):
        yield from check_energy_zero(lone.of_head(head), splits.train.of_head(head))


def shared_frames(splits: Splits) -> dict[tuple[str, str], Frames]:
    """The held-out frames that are also, with that head and state, in a set that shaped the model."""

    def identities(frames: Frames) -> np.ndarray:
        return frames.column("geometry_hash") ^ kind_identities(frames, DIGITS)

    sets = list(splits.named().items())
    shared = {}
    for index, (first, seen) in enumerate(sets[:2]):
        known = np.unique(identities(seen))
        for second, frames in sets[index + 1 :] if len(known) else []:
            hashes = identities(frames)
            if (again := known[np.searchsorted(known, hashes) % len(known)] == hashes).any():
                shared[first, second] = frames.select(again)
    return shared


def _first_few(findings: list[str]) -> str:
    rest = [f"mlip inspect lists {len(findings) - SHOWN:,} more"] if len(findings) > SHOWN else []
    return printable(". ".join([*findings[:SHOWN], *rest]))
