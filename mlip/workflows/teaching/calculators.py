"""Make the ASE calculator that a user names, and get checked labels from it."""

import contextlib
import pkgutil
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from ase import Atoms

from mlip.config.schema import CalculatorConfig
from mlip.core.errors import UserError, first_line
from mlip.core.quantities import CHARGES, DIPOLE, ENERGY, FORCES, QUANTITIES, STRESS
from mlip.core.text import printable
from mlip.system.signals import stop_request

if TYPE_CHECKING:  # a process that only labels need not import torch
    from mlip.parallel.world import World

T = TypeVar("T")


def make_calculator(config: CalculatorConfig, section: str) -> Any:
    """Return the calculator. `section` is that of its keys, for messages."""
    place, example = f"{section}.calculator={config.calculator}", "ase.calculators.emt.EMT"
    try:
        factory = pkgutil.resolve_name(str(config.calculator))
    except Exception as error:  # the user's module may raise anything
        raise UserError(
            f"{place} cannot be imported ({described(error)}); give a path such as {example}. "
            "For a module of your own, put its folder in PYTHONPATH"
        ) from error
    if not callable(factory):
        raise UserError(f"{place} is not a class or a function; give one that makes a calculator, such as {example}")
    try:
        calculator = factory(**config.calculator_options)
    except Exception as error:
        raise UserError(f"{place} cannot be made ({described(error)}); check {section}.calculator_options") from error
    if not hasattr(calculator, "get_forces"):
        raise UserError(f"{place} gives a {type(calculator).__name__}, which is not an ASE calculator with forces")
    return calculator


def computed_labels(calculator: Any, structure: Atoms, wanted: Collection[str] = ()) -> dict[str, Any]:
    """Return the energy, the forces, and those of the `wanted` labels that the calculator offers."""
    atoms, labels = structure.copy(), dict[str, Any]()
    atoms.set_constraint()  # or fixed atoms would get no force
    atoms.calc = calculator

    def if_offered(name: str, compute: Callable[[], Any]) -> dict[str, Any]:
        with contextlib.suppress(NotImplementedError):
            return {name: compute()} if name in wanted else {}
        return {}

    # The stress first: a calculation that gives it also gives the forces, but not the other way round.
    with stop_request().at_once():
        if atoms.pbc.any() and atoms.cell.rank == 3:
            labels |= if_offered(STRESS.name, atoms.get_stress)
        labels |= {FORCES.name: atoms.get_forces(), ENERGY.name: atoms.get_potential_energy()}
        labels |= if_offered(CHARGES.name, atoms.get_charges)
        if not atoms.pbc.any():
            labels |= if_offered(DIPOLE.name, atoms.get_dipole_moment)
    # With smearing, the forces are the gradient of the free energy.
    if (free_energy := getattr(calculator, "results", {}).get("free_energy")) is not None:
        labels[ENERGY.name] = free_energy
    return {name: _checked(name, values, len(labels[FORCES.name])) for name, values in labels.items()}


def shared_out(work: Callable[[Atoms], T], structures: Sequence[Atoms], world: "World") -> list[T]:
    """Return the result of `work` for each structure, on every rank. No rank waits for longer than one takes."""
    results = []
    for start in range(0, len(structures), world.size):
        mine = structures[start : start + world.size][world.rank :: world.size]
        results += [result for of_rank in world.gather(list(map(work, mine))) for result in of_rank]
    return results


def _checked(name: str, values: Any, atoms: int) -> Any:
    quantity, array = QUANTITIES[name], np.asarray(values, float)
    if array.shape != (shape := (atoms, *quantity.shape) if quantity.per_atom else quantity.shape):
        raise ValueError(f"the calculator's {name} has the shape {array.shape}, and must have {shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"the calculator gave NaN or inf as the {quantity.noun}")
    return array if shape else float(array)


def described(error: BaseException) -> str:
    return printable(f"{type(error).__name__}: {first_line(error)[:300]}")
