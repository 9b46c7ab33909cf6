"""Compute the updates of the matrix optimizers on stacks of equally shaped matrices, `[blocks, rows, columns]`.

Nothing here knows where a parameter lives, and SOAP and Muon never make the host wait for a GPU. Each returns an update
of about the size of Adam's. A `_foreach` function does its work for all stacks in one kernel.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mlip.config.schema import OptimizerConfig

EPSILON = 1e-8
# This is added to a statistic's eigenvalues, relative to their sum. Without it, rounding picks the directions that no
# gradient has visited, and the run would depend on the order of a sum.
DAMPING = 1e-6
AXES = {"left": 1, "right": 2}

Stacks = Sequence[Tensor]
Shapes = Sequence[tuple[int, ...]]


class Preconditioner:
    """A preconditioner's `state` has a tensor for each stack under each name. They only ever change in place."""

    lookahead = 0  # the momentum is taken as it will be so many steps later, if the gradient stays the same

    def __init__(self, config: OptimizerConfig, shapes: Shapes, like: Tensor) -> None:
        self.config = config
        self.state = {"momentum": [like.new_zeros(shape) for shape in shapes]}
        self.failures = like.new_zeros(1, dtype=torch.float64)

    def update(self, gradients: list[Tensor], step: int) -> Stacks:
        """Return what to subtract from the weights at unit learning rate. Steps count from 1."""
        raise NotImplementedError

    def _momenta(self, gradients: list[Tensor]) -> list[Tensor]:
        torch._foreach_lerp_(self.state["momentum"], gradients, 1 - self.config.beta1)
        if not self.lookahead:
            return self.state["momentum"]
        return list(torch._foreach_lerp(gradients, self.state["momentum"], self.config.beta1**self.lookahead))


class Muon(Preconditioner):
    """Muon orthogonalises Nesterov momentum by Newton-Schulz (Jordan et al. 2024), scaled as in arXiv:2502.16982."""

    lookahead = 1

    def update(self, gradients: list[Tensor], step: int) -> Stacks:
        return [self._orthogonalised(stack) for stack in self._momenta(gradients)]

    def _orthogonalised(self, x: Tensor) -> Tensor:
        rows, columns = x.shape[1:]
        x = x.mT if rows > columns else x
        x = x / _norms(x).clamp(min=EPSILON)
        for _ in range(5):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        return (x.mT if rows > columns else x) * (0.2 * math.sqrt(max(rows, columns)))


@dataclass(frozen=True)
class _Sides:
    """These are all the left and right sides of one size, which are decomposed together."""

    statistics: Tensor  # [sides, size, size]
    factors: Tensor  # [sides, size, size]
    places: dict[tuple[str, int], slice]  # the rows that belong to each side of each stack
    columns: Tensor  # 0 to size - 1
    failed: Tensor  # [sides, 1, 1]: whether the last decomposition failed

    def damped(self) -> Tensor:
        """Return the statistics scaled to unit trace, plus the damping."""
        trace = self.statistics.diagonal(dim1=1, dim2=2).sum(1).clamp(min=torch.finfo(self.statistics.dtype).tiny)
        damped = self.statistics / trace[:, None, None]
        damped.diagonal(dim1=1, dim2=2).add_(DAMPING)
        return damped


class _Kronecker(Preconditioner):
    """This base keeps running means of G Gᵀ and Gᵀ G, and derives a factor from each every few steps."""

    def __init__(self, config: OptimizerConfig, shapes: Shapes, like: Tensor) -> None:
        super().__init__(config, shapes, like)
        self.state["variance"] = [like.new_zeros(shape) for shape in shapes]
        places: dict[int, dict[tuple[str, int], slice]] = defaultdict(dict)
        counts: dict[int, int] = defaultdict(int)
        for stack, shape in enumerate(shapes):
            for side, size in zip(AXES, shape[1:], strict=True):
                places[size][side, stack] = slice(counts[size], counts[size] + shape[0])
                counts[size] += shape[0]
        self.sides = {}
        for size, count in counts.items():
            identities = torch.eye(size, dtype=like.dtype, device=like.device).repeat(count, 1, 1)
            columns, failed = torch.arange(size, device=like.device), like.new_zeros(count, 1, 1, dtype=torch.bool)
            self.sides[size] = _Sides(torch.zeros_like(identities), identities, places[size], columns, failed)
        for side, axis in AXES.items():
            found = [(self.sides[shape[axis]], places[shape[axis]][side, stack]) for stack, shape in enumerate(shapes)]
            self.state[f"{side}_statistic"] = [sides.statistics[place] for sides, place in found]
            self.state[side] = [sides.factors[place] for sides, place in found]

    def _observe(self, gradients: Stacks) -> None:
        for side in AXES:
            self._add_squares(side, gradients)

    def _add_squares(self, side: str, stacks: Stacks) -> None:
        for statistic, stack in zip(self.state[f"{side}_statistic"], stacks, strict=True):
            factors = (stack, stack.mT) if side == "left" else (stack.mT, stack)
            statistic.baddbmm_(*factors, beta=self.config.beta2, alpha=1 - self.config.beta2)

    def _is_due(self, step: int) -> bool:
        return step % self.config.precondition_every == 0 or step < self.config.precondition_every

    def _between_factors(self, stacks: Stacks, transposed: bool = False) -> list[Tensor]:
        triples = zip(self.state["left"], stacks, self.state["right"], strict=True)
        return [left @ x @ right.mT if transposed else left.mT @ x @ right for left, x, right in triples]

    def _adam(self, gradients: list[Tensor], momenta: list[Tensor], step: int) -> Stacks:
        torch._foreach_lerp_(self.state["variance"], torch._foreach_mul(gradients, gradients), 1 - self.config.beta2)
        correction = math.sqrt(1 - self.config.beta2**step)
        updates = torch._foreach_sqrt(self.state["variance"])
        torch._foreach_add_(updates, EPSILON * correction)
        torch._foreach_reciprocal_(updates)
        torch._foreach_mul_(updates, momenta)
        torch._foreach_mul_(updates, correction / (1 - self.config.beta1 ** (step + self.lookahead)))
        return updates

    def _replace(self, sides: _Sides, decompose: Callable[[Tensor], Tensor], matrices: Tensor) -> None:
        """Take the new factor of each side whose decomposition worked."""
        try:
            new = decompose(matrices)
        except torch.linalg.LinAlgError:
            new = torch.full_like(matrices, math.nan)
        total = new.sum((1, 2), keepdim=True)
        torch.ne(total - total, 0, out=sides.failed)  # `isfinite` takes twice the kernels
        torch.where(sides.failed, sides.factors, new, out=sides.factors)

    def _count_failures(self) -> None:
        self.failures += torch.cat([sides.failed for sides in self.sides.values()]).sum()


class Soap(_Kronecker):
    """SOAP runs Adam in the eigenbasis of Shampoo's statistics (Vyas et al., arXiv:2409.11321).

    The basis starts as the identity and follows by power iteration. The paper starts from the eigenvectors
    of the first gradient's statistics, most of which are arbitrary.
    """

    def update(self, gradients: list[Tensor], step: int) -> Stacks:
        rotated = self._between_factors(gradients), self._between_factors(self._momenta(gradients))
        updates = self._between_factors(self._adam(*rotated, step), transposed=True)
        self._observe(gradients)
        if self._is_due(step):
            self._refresh()
        return updates

    def _refresh(self) -> None:
        """Update the eigenbases, and move the variances along with their basis vectors."""
        orders = {key: order for sides in self.sides.values() for key, order in self._rotate(sides).items()}
        moved = []
        for stack, variance in enumerate(self.state["variance"]):
            rows, columns = orders["left", stack].mT.expand_as(variance), orders["right", stack].expand_as(variance)
            moved.append(variance.gather(1, rows).gather(2, columns))
        torch._foreach_copy_(self.state["variance"], moved)
        self._count_failures()

    def _rotate(self, sides: _Sides) -> dict[tuple[str, int], Tensor]:
        """Do a power iteration. Return the basis vectors' new order, `[blocks, 1, size]`, by side and stack."""
        product = sides.damped() @ sides.factors
        order = (sides.factors * product).sum(1, keepdim=True).argsort(dim=2, descending=True, stable=True)
        self._replace(sides, orthonormal_columns, product.gather(2, order.expand_as(product)))
        order = sides.columns.where(sides.failed, order)
        return {key: order[place] for key, place in sides.places.items()}


class KlSoap(Soap):
    """KL-SOAP whitens one side of the gradient for the other side's statistic (Lin et al., arXiv:2509.03378).

    Here its momentum also looks ahead, twice as far as Nesterov's. That damps the swings of the stiff directions, such
    as a bond's length, so that the soft ones can have a longer momentum.
    """

    lookahead = 2

    def _observe(self, gradients: Stacks) -> None:
        whitening: dict[tuple[str, int], Tensor] = {}
        for sides in self.sides.values():
            eigenvalues = (sides.factors * (sides.damped() @ sides.factors)).sum(1, keepdim=True).clamp(min=DAMPING)
            scaled = sides.factors * (eigenvalues / eigenvalues.mean(2, keepdim=True)).rsqrt()
            whitening |= {key: scaled[place] for key, place in sides.places.items()}
        self._add_squares("left", [stack @ whitening["right", n] for n, stack in enumerate(gradients)])
        self._add_squares("right", [whitening["left", n].mT @ stack for n, stack in enumerate(gradients)])


def orthonormal_columns(matrices: Tensor) -> Tensor:
    """Return the Q of a QR decomposition, up to the sign of each column.

    CUDA would decompose one matrix after another, so a GPU takes two rounds of Cholesky QR (Fukaya et al. 2014). In
    float64 that is exact to rounding up to a condition number of 10⁷, and DAMPING keeps it near 10⁶ at most.
    """
    if matrices.is_cpu:
        return torch.linalg.qr(matrices).Q
    columns = matrices.double()
    for _ in range(2):
        factor, status = torch.linalg.cholesky_ex(columns.mT @ columns, upper=True)  # `cholesky` would wait
        columns = torch.linalg.solve_triangular(factor, columns, upper=True, left=False)
    return columns.to(matrices.dtype).masked_fill(status[:, None, None] != 0, math.nan)


class Shampoo(_Kronecker):
    """Shampoo takes L^(-1/4) M R^(-1/4) (Gupta et al., arXiv:1802.09568), with each block's size grafted from Adam."""

    def update(self, gradients: list[Tensor], step: int) -> Stacks:
        momenta = self._momenta(gradients)
        self._observe(gradients)
        if self._is_due(step):
            for sides in self.sides.values():
                self._replace(sides, _inverse_fourth_root, sides.damped())
            self._count_failures()
        tiny = torch.finfo(gradients[0].dtype).tiny
        pairs = zip(self._between_factors(momenta), self._adam(gradients, momenta, step), strict=True)
        return [direction / _norms(direction).clamp(min=tiny) * _norms(adam) for direction, adam in pairs]


def _inverse_fourth_root(matrices: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(matrices)
    return vectors * values.clamp(min=DAMPING).pow(-0.25)[:, None] @ vectors.mT


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)


PRECONDITIONERS: dict[str, type[Preconditioner]] = {"klsoap": KlSoap, "soap": Soap, "shampoo": Shampoo, "muon": Muon}
