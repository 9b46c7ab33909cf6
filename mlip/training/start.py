"""The potential that a run starts from: a new one, or another run's, made ready for fine-tuning."""

import contextlib
import dataclasses

import numpy as np
import torch

from mlip.config.schema import Config
from mlip.data.batch import Batch
from mlip.data.cache.frames import Frames
from mlip.data.dataset import Dataset
from mlip.data.references import fit_reference_changes, fit_reference_energies
from mlip.errors import UserError
from mlip.evaluation.scores import map_pieces
from mlip.guest import Seeded
from mlip.memory import capacity, explained
from mlip.models.backbone import ModelSpec
from mlip.models.file import ModelFile
from mlip.models.potential import Potential
from mlip.nn.layers import Role, parameter_roles
from mlip.nn.lora import add_adapters
from mlip.parallel.world import World
from mlip.quantities import QUANTITIES

REFIT_FRAMES = 2000
MOST_BINDING = 12.0  # eV; no element's atoms are bound by more
WEIGHED_FROM = 10**7  # width² × layers. A smaller model is built sooner than it is weighed


def new_model(config: Config, dataset: Dataset) -> ModelFile:
    statistics = dataset.statistics
    spec = ModelSpec.new(
        config.model,
        statistics.elements,
        outputs=_outputs(config, dataset),
        mean_neighbors=statistics.mean_neighbors,
        energy_scale=statistics.forces_rms or 1.0,  # a typical force over 1 Å
    )
    potential = _built(spec, config)
    if spec.width_ratio != 1 and Role.HIDDEN not in parameter_roles(potential.backbone).values():
        raise UserError(f"model.base_width: model={config.model.name} does not declare the roles that μP needs")
    potential.reference_energies.copy_(torch.from_numpy(statistics.reference_energies))
    if statistics.pinned:
        unbound = dataset.train.composition()[:, list(spec.elements)] @ statistics.reference_energies
        binding = dataset.train.column("energy") - unbound
        changes = fit_reference_energies(dataset.train, spec.elements, binding, robust=True)
        _shift_offsets(potential, changes, statistics.pinned)
    return ModelFile(spec, potential.state_dict(), {})


def adapted_model(source: ModelFile, config: Config, dataset: Dataset, world: World) -> ModelFile:
    """`source` with the data's new elements and labels added, and its energy offsets fitted to the data."""
    statistics, known = dataset.statistics, source.spec.elements
    added = [element for element in statistics.elements if element not in known]
    outputs = tuple(dict.fromkeys([*source.spec.outputs, *_outputs(config, dataset)]))
    spec = dataclasses.replace(source.spec, elements=(*known, *added), outputs=outputs)
    potential = _built(spec, config, world.device).eval()
    roles, tensors = parameter_roles(potential), potential.state_dict()
    for name, old in source.tensors.items():
        if roles.get(name) is Role.TABLE:  # a new element starts near the average one
            tensors[name].mul_(0.1).add_(old.mean(0).to(world.device))
        tensors[name][tuple(map(slice, old.shape))] = old

    for element, energy in zip(statistics.elements, statistics.reference_energies, strict=True):
        index = spec.elements.index(element)
        if element in statistics.pinned and element in known and not potential.binding_energies[index]:
            # The old reference was that of a bound atom, which stays where it is unless the zero of energy has moved.
            binding = potential.reference_energies[index] - energy
            potential.binding_energies[index] = binding if abs(binding) < MOST_BINDING else 0
        if element in statistics.pinned or element in added:
            potential.reference_energies[index] = energy
    # Fitted to what the network leaves, not to the labels: it keeps its share of each energy.
    labelled = dataset.train.select(dataset.train.has("energy"))
    sample = labelled.select(np.random.default_rng(0).permutation(len(labelled))[:REFIT_FRAMES])
    changes = fit_reference_changes(sample, spec.elements, _energy_errors(potential, sample, config, world), added)
    _shift_offsets(potential, changes, statistics.pinned)
    return ModelFile(spec, potential.cpu().state_dict(), {})


def _built(spec: ModelSpec, config: Config, device: torch.device | str = "cpu") -> Potential:
    with explained(lambda: f"building a model with {spec.size}; lower them, or use more memory"):
        # Linux grants more than it has, and then kills the process with no message. Every rank holds two copies.
        if spec.width**2 * spec.arguments.layers >= WEIGHED_FROM and 2 * _bytes(spec, config) > capacity():
            raise MemoryError
        return Potential(spec, config.inference_precision, config.seed).to(device)


def _bytes(spec: ModelSpec, config: Config) -> int:
    """Of the weights, without allocating them; zero for a plugin that cannot be built so."""
    with contextlib.suppress(RuntimeError, TypeError), torch.device("meta"):
        return sum(parameter.nbytes for parameter in Potential(spec, config.inference_precision).parameters())
    return 0


def _outputs(config: Config, dataset: Dataset) -> tuple[str, ...]:
    wanted = (name for name in dataset.train.labels if config.loss.weight(name))
    return tuple(name for name in wanted if QUANTITIES[name].from_descriptors)


def _shift_offsets(potential: Potential, changes: np.ndarray, pinned: tuple[int, ...]) -> None:
    """By `changes` [elements], leaving the energies of the `pinned` elements' lone atoms as they are."""
    elements = potential.spec.elements
    for index, change in enumerate(changes):
        offsets = potential.binding_energies if elements[index] in pinned else potential.reference_energies
        offsets[index] += change


def _energy_errors(potential: Potential, frames: Frames, config: Config, world: World) -> np.ndarray:
    def of_piece(indices: list[int], batch: Batch) -> tuple[list[int], torch.Tensor]:
        return indices, (batch.values["energy"] - potential(batch)["energy"]).cpu()

    errors = torch.zeros(len(frames), dtype=torch.float64)
    for indices, found in map_pieces(of_piece, frames, world, config.data.max_atoms):
        errors[indices] = found
    return world.sum(errors).numpy()


def trainable_potential(model: ModelFile, config: Config, has_new_elements: bool = False) -> Potential:
    potential = model.potential(config.precision)
    if config.finetune == "full":
        return potential.requires_grad_(True)
    if config.finetune == "lora":
        with Seeded(config.seed), explained(lambda: f"adding adapters; lower lora_rank={config.lora_rank}"):
            add_adapters(potential.backbone, config.lora_rank)
    elif hasattr(potential.backbone, "readout"):
        potential.backbone.readout.requires_grad_(True)
    if not any(parameter.requires_grad for parameter in potential.parameters()):
        raise UserError(f"model={config.model.name} has nothing for finetune={config.finetune} to train; use full")
    potential.readouts.requires_grad_(True)
    for name, role in parameter_roles(potential).items():
        if has_new_elements and role is Role.TABLE:
            potential.get_parameter(name).requires_grad_(True)
    if config.precision == "bf16":
        for parameter in potential.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.data.bfloat16()
    return potential
