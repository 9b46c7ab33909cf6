"""Build the potential that a run starts from, and choose which of its weights are trained."""

import contextlib
from collections.abc import Collection

import numpy as np
import torch

from mlip.config.schema import Config
from mlip.core.conditions import with_lone_atoms
from mlip.core.errors import UserError
from mlip.core.quantities import CHARGES, DIPOLE, QUANTITIES
from mlip.data.dataset import Dataset
from mlip.data.references import fit_reference_energies
from mlip.data.statistics import Statistics
from mlip.models.file.model_file import ModelFile
from mlip.models.potential import Potential
from mlip.models.spec import ModelSpec
from mlip.nn.layers import Role, parameter_roles
from mlip.nn.lora import add_adapters
from mlip.system.memory import capacity, explained
from mlip.system.torch_state import Seeded

WEIGHED_FROM = 10**7  # width² × layers. A smaller model is built sooner than it is weighed


def new_model(config: Config, dataset: Dataset) -> ModelFile:
    statistics = dataset.statistics
    spec = ModelSpec.new(
        config.model,
        statistics.elements,
        outputs=outputs_for(config, dataset),
        mean_neighbors=statistics.mean_neighbors,
        energy_scale=statistics.forces_rms or 1.0,  # a typical force over 1 Å
        conditions=with_lone_atoms(dataset.conditions, statistics.lone_atoms),
    )
    potential = built(spec, config)
    if spec.width_ratio != 1 and Role.HIDDEN not in parameter_roles(potential.backbone).values():
        raise UserError(f"model.base_width: model={config.model.name} does not declare the roles that μP needs")
    for head, references in statistics.references.items():
        places = [spec.elements.index(element) for element in references.elements]
        potential.offsets_of(head)[0][places] = torch.from_numpy(references.energies)
        if len(spec.conditions.states) > 1:
            potential.state_energies[head] = torch.from_numpy(references.state_energies)
        if references.pinned:
            frames = dataset.train.of_head(head)
            changes, binding = np.zeros(len(spec.elements)), references.residuals(frames, spec.conditions)
            changes[places] = fit_reference_energies(frames, references.elements, binding, robust=True)
            shift_offsets(potential, head, changes, references.pinned)
    fill_missing_offsets(potential, statistics, spec.elements)
    return ModelFile(spec, potential.state_dict(), {})


def built(spec: ModelSpec, config: Config, device: torch.device | str = "cpu") -> Potential:
    with explained(lambda: f"building a model with {spec.size}; lower them, or use more memory"):
        # Linux grants more than it has, and then kills the process with no message. Every rank holds two copies.
        if spec.width**2 * spec.arguments.layers >= WEIGHED_FROM and 2 * _bytes(spec, config) > capacity():
            raise MemoryError
        return Potential(spec, config.inference_precision, config.seed).to(device)


def _bytes(spec: ModelSpec, config: Config) -> int:
    """Return the size of the weights without allocating them, or zero for a plugin that cannot be built so."""
    with contextlib.suppress(RuntimeError, TypeError), torch.device("meta"):
        return sum(parameter.nbytes for parameter in Potential(spec, config.inference_precision).parameters())
    return 0


def outputs_for(config: Config, dataset: Dataset) -> tuple[str, ...]:
    wanted = [name for name in dataset.train.labels if config.loss.weight(name)]
    if DIPOLE.name in wanted or config.model.electrostatics:
        wanted.append(CHARGES.name)
    return tuple(name for name in dict.fromkeys(wanted) if QUANTITIES[name].from_descriptors)


def shift_offsets(potential: Potential, head: int, changes: np.ndarray, pinned: Collection[int]) -> None:
    """Move a head's offsets by `changes` [elements], but not the energies of the `pinned` elements' lone atoms."""
    reference_energies, binding_energies = potential.offsets_of(head)
    for index, (element, change) in enumerate(zip(potential.spec.elements, changes, strict=True)):
        (binding_energies if element in pinned else reference_energies)[index] += change


def fill_missing_offsets(potential: Potential, statistics: Statistics, elements: Collection[int]) -> None:
    """Give a head whose frames lack one of these elements the offsets of the first head that has it."""
    for element in elements:
        index = potential.spec.elements.index(element)
        owners = [head for head, references in statistics.references.items() if element in references.elements]
        for head in set(range(potential.spec.conditions.head_count)) - set(owners):
            for mine, theirs in zip(potential.offsets_of(head), potential.offsets_of(owners[0]), strict=True):
                mine[index] = theirs[index]


def trainable_potential(model: ModelFile, config: Config, has_new_elements: bool = False) -> Potential:
    potential = model.potential(config.precision, side_outputs=config.side_labels)
    if config.finetune == "full":
        return potential.requires_grad_(True)
    if config.finetune == "lora":
        with Seeded(config.seed), explained(lambda: f"adding adapters; lower lora_rank={config.lora_rank}"):
            add_adapters(potential.backbone, config.lora_rank)
    elif hasattr(potential.backbone, "readout"):
        potential.backbone.readout.requires_grad_(True)
    if not any(parameter.requires_grad for parameter in potential.parameters()):
        raise UserError(f"model={config.model.name} has nothing for finetune={config.finetune} to train; use full")
    for part in potential.modules_beside_backbone():
        part.requires_grad_(True)
    for name, role in parameter_roles(potential).items():
        if has_new_elements and role is Role.TABLE:
            potential.get_parameter(name).requires_grad_(True)
    if config.precision == "bf16":
        for parameter in potential.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.data.bfloat16()
    return potential
