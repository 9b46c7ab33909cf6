"""Build the potential that a run starts from, and choose which of its weights are trained."""

import contextlib

import torch

from mlip.config.schema import Config
from mlip.core.conditions import with_lone_atoms
from mlip.core.errors import UserError
from mlip.core.quantities import CHARGES, DIPOLE, QUANTITIES
from mlip.data.dataset import Dataset
from mlip.models.file.model_file import ModelFile
from mlip.models.potential import Potential
from mlip.models.spec import ModelSpec
from mlip.nn.layers import Role, parameter_roles
from mlip.nn.lora import add_adapters
from mlip.system.memory import capacity, explained
from mlip.system.torch_state import Seeded
from mlip.training.offsets import fill_missing_offsets, fit_binding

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
    fit_binding(potential, dataset, config.data.max_atoms)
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
        if has_new_elements and role.is_table:
            potential.get_parameter(name).requires_grad_(True)
    if config.precision == "bf16":
        for parameter in potential.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.data.bfloat16()
    return potential
