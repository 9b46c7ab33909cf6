"""Find frames that hold what a model knows, for a fine-tune that is given none to replay."""

import contextlib
from functools import partial

import numpy as np
from ase import Atoms
from ase.build import bulk

from mlip.core.conditions import State
from mlip.core.errors import UserError
from mlip.core.findings import Finding, Level
from mlip.core.quantities import LABELS
from mlip.data.references import LEAST_SHIFT
from mlip.data.sampling.groups import is_among
from mlip.inference.select import select_engine
from mlip.integrations.model import Model
from mlip.models.file.model_file import ModelFile
from mlip.parallel.world import World
from mlip.scoring.scores import score_sets
from mlip.workflows.evaluate.own_frames import recorded_datasets
from mlip.workflows.finetune.adaptation import UNDERSTOOD
from mlip.workflows.finetune.replay import REPLAY
from mlip.workflows.teaching.calculators import shared_out
from mlip.workflows.teaching.probes import sampled, shaken
from mlip.workflows.teaching.structures import with_labels
from mlip.workflows.train.data import SET, TrainingData

SAME_ZERO = 0.01  # eV/atom
MOST_FRAMES = 20_000  # of old data that is read unasked, since its cache may have to be built again
MOST_ATOMS = {"train": 30_000, "valid": 2000, "test": 10_000}  # that are taken from it
ASKED, PARENT_ATOMS, CRYSTAL_ATOMS = 200, 1000, 32
SURE = 0.3  # the model's mean force uncertainty on a structure that it knows, over a typical force
NEAR_WEIGHT = 0.25  # of the structures near the new frames, whose own labels must win


def is_own_data(source: ModelFile, data: TrainingData) -> bool:
    """Return whether the run goes on with the model's own frames or folder, so that there is nothing to forget."""
    path, digest = source.recorded("data").get("path") or None, source.recorded("fingerprints").get("train")
    return path == data.config.data.path or digest == data.dataset.train.fingerprint


def known_frames(source: ModelFile, start: ModelFile, data: TrainingData, world: World) -> tuple[list[Atoms], Finding]:
    """Return labelled structures that the `source` knows, unless the `start` that was made of it disagrees."""
    if shift := _other_zero(source, start, data, world):
        text = (
            f"The starting model may forget, since the new frames move its energies by {shift:.3g} eV/atom, as another "
            "level of theory or another substance does. To keep both, give them a head, as with data.head=new"
        )
        return [], Finding(Level.NOTE, text, name=REPLAY)
    model, conditions = Model(source, str(world.device), data.config.inference_precision), start.spec.conditions
    old, made = world.on_main(lambda: _old_frames(source, data)), []  # other nodes may not see the files
    if source.uncertainty and (not old or source.provenance.get("init_from")):  # it knows more than its last frames
        asked = _shaken(sampled(data.dataset.train, PARENT_ATOMS, True), model, np.random.default_rng(data.config.seed))
        made = list(filter(None, shared_out(partial(_if_sure, model, SURE * source.spec.energy_scale), asked, world)))
    # A file that records no heads or states takes those of the new frames, which its own frames may then lack.
    fits = conditions == conditions.joined(model.heads, source.spec.conditions.states or [State()])
    if fits and any(atoms.info[SET] == "train" for atoms in old + made):
        text = f"The starting model replays {len(old)} of its own frames, and {len(made)} that it has labelled itself"
        return old + made, Finding(Level.NOTE, text, name=REPLAY)
    text = "The starting model may forget, since no other frames that it knows are at hand. Name some with replay=PATH"
    return [], Finding(Level.NOTE, text, name=REPLAY)


def _other_zero(source: ModelFile, start: ModelFile, data: TrainingData, world: World) -> float:
    """Return by how many eV/atom the new frames have moved the model's energies, or 0 if ignorance may explain it.

    A small shift is another zero only if the model is sure of the frames, has their forces right, and is off by a
    constant in their energies.
    """
    frames, old = data.dataset.train.shuffled(100), source.offsets()
    frames = frames.select(frames.column("head") < len(old.of_elements))
    moves = start.offsets().of_elements[: len(old.of_elements), : len(old.elements)] - old.of_elements
    of_frames = frames.composition()[:, list(old.elements)].toarray() * moves[frames.column("head")]
    shift = float(np.mean(np.abs(of_frames.sum(1)) / frames.sizes)) if len(frames) else 0.0
    if not (SAME_ZERO < shift <= LEAST_SHIFT and source.uncertainty and start.spec.elements == old.elements):
        return shift * (shift > LEAST_SHIFT)
    engine = select_engine(source, str(world.device), data.config.inference_precision, uncertainty=True, native=False)
    errors = score_sets(engine, {"new": frames}, world, data.config.data.max_atoms)[0].metrics()
    is_understood = errors.get("forces_rmse", np.inf) < UNDERSTOOD * (data.dataset.statistics.forces_rms or 0)
    is_constant = shift > max(0.95 * errors.get("energy_per_atom_rmse", 0), 5 * errors["energy_per_atom_uncertainty"])
    return shift * (is_understood and is_constant)


def _old_frames(source: ModelFile, data: TrainingData) -> list[Atoms]:
    """Return a sample of the model's own frames, less those among the new ones, if they are where they were."""
    structures, is_small = [], source.recorded("frames").get("train", 0) <= MOST_FRAMES
    with contextlib.suppress(UserError):
        for old in recorded_datasets(source, {"data.cache_dir": data.config.data.cache_dir}) if is_small else ():
            for name, frames in old.named().items():
                name = "test" if name.startswith("test") else name
                for atoms in sampled(frames.select(~is_among(frames, [data.dataset.frames])), MOST_ATOMS[name], True):
                    atoms.info[SET] = name
                    structures.append(atoms)
    return structures


def _shaken(own: list[Atoms], model: Model, random: np.random.Generator) -> list[Atoms]:
    """Return structures that the model may know, which are near the new frames and near its elements' crystals."""
    asked, crystals = [], []
    for symbol in model.elements if any(atoms.pbc.any() for atoms in own) else ():
        with contextlib.suppress(ValueError, RuntimeError):  # ASE has only the simple crystals
            crystals.append(bulk(symbol).repeat(round((CRYSTAL_ATOMS / len(bulk(symbol))) ** (1 / 3))))
    for number in range(ASKED):
        parents, weight = (crystals, 1) if crystals and number % 2 else (own, NEAR_WEIGHT)
        asked.append(atoms := shaken(parents[random.integers(len(parents))], random))
        name = {0: "valid", 1: "test"}.get(number // 2 % 10, "train")
        atoms.info |= {"config_weight": weight, "head": str(random.choice(model.heads)), SET: name}
    return asked


def _if_sure(model: Model, limit: float, atoms: Atoms) -> Atoms | None:
    with contextlib.suppress(UserError):  # it has an element or a state that is new to the model
        results = model.predict(atoms, head=atoms.info["head"], uncertainty=True)
        if results["forces_uncertainty"].mean() < limit:
            return with_labels(atoms, {label.name: results[label.name] for label in LABELS if label.name in results})
    return None
