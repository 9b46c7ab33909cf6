"""A strategy says how the ranks share a model. The base class is one process alone, and DDP on several."""

import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mlip.graph.batch import Batch
from mlip.models.potential import Potential, Prediction
from mlip.nn.layers import parameter_roles
from mlip.parallel.shards import Shard, local_part
from mlip.parallel.world import World


class Strategy:
    """Takes over a potential whose weights are already loaded and are the same on all ranks.

    `shard_count` consecutive ranks hold one copy of the model between them. `root` is the module to call, if that
    is not the potential itself but one that wraps it.
    """

    def __init__(self, potential: Potential, world: World, shard_count: int = 1, root: nn.Module | None = None) -> None:
        self.potential, self.world, self.shard_count = potential, world, shard_count
        roles = parameter_roles(potential)
        aside = potential.side_parameter_names() if isinstance(potential, Potential) else set()
        shapes = {name: parameter.shape for name, parameter in potential.named_parameters()}
        self.module, parameters = self._wrap(potential.to(world.device), root or potential)
        first = world.rank - world.rank % shard_count
        counts = world.gather({name: local_part(parameters[name]).numel() for name in shapes})
        # bounds[name][k : k + 2] is the span held by the k-th rank of each copy.
        self.bounds = {
            name: [0, *itertools.accumulate(count[name] for count in counts[first : first + shard_count])]
            for name in shapes
        }
        self.shards = [
            Shard(name, roles[name], shape, *self.span(name, world.rank), parameters[name])
            for name, shape in shapes.items()
        ]
        self.trainable = [shard for shard in self.shards if shard.parameter.requires_grad]
        # A readout on the side must not change the others' steps by way of clipping.
        self._measured = [shard for shard in self.trainable if shard.name not in aside]
        self._kept: list[Tensor] = []
        self.copy_group = None
        if 1 < shard_count < world.size:
            self.copy_group = dist.new_subgroups(shard_count, timeout=world.timeout)[0]

    def _wrap(self, potential: Potential, root: nn.Module) -> tuple[nn.Module, dict[str, nn.Parameter]]:
        """Return the module to call, and its parameters by the names that they had before."""
        return root, dict(potential.named_parameters())

    def span(self, name: str, rank: int) -> tuple[int, int]:
        """Return the start and the stop of the elements of a parameter that `rank` holds."""
        index = rank % self.shard_count
        return self.bounds[name][index], self.bounds[name][index + 1]

    def predict(self, batch: Batch) -> Prediction:
        return self.module(batch)

    def accumulate(self, loss: Tensor) -> None:
        """Add the gradient of one micro-batch's `loss`. All ranks must call this equally often."""
        parameters = [shard.parameter for shard in self.trainable]
        if self._kept:  # in one kernel, where `backward` takes one for each parameter
            torch._foreach_add_(self._kept, [part.contiguous() for part in torch.autograd.grad(loss, parameters)])
        else:
            loss.backward(inputs=parameters)

    def keep_gradients(self) -> None:
        """Keep the gradients in the same memory from now on, as a CUDA graph needs them. FSDP cannot do this."""
        self._kept = [torch.zeros_like(shard.parameter) for shard in self.trainable]
        for shard, gradient in zip(self.trainable, self._kept, strict=True):
            shard.parameter.grad = gradient

    def reduce(self, numbers: Tensor) -> Tensor:
        """Finish the gradients' sum over ranks, after the last `accumulate` of a step.

        Return the ranks' sum of `numbers`, which share that one collective, and then the gradients' squared norm.
        """
        if self.world.size > 1:
            # Not DistributedDataParallel: it regroups its buckets after the first step, which changes the
            # order of the sum, so a resumed run would round differently from an undisturbed one.
            parts = [shard.gradient for shard in self.trainable]
            parts.append(numbers := numbers.to(parts[0].dtype, copy=True))
            torch._foreach_copy_(parts, self.world.sum(torch.cat(parts)).split([len(part) for part in parts]))
        return torch.cat([numbers, self._squared_norm()])

    def _squared_norm(self) -> Tensor:
        """Return the squared norm of the gradients that this rank holds, [1]."""
        norms = torch.stack(torch._foreach_norm([shard.gradient for shard in self._measured])).double()
        return norms.square().sum(0, keepdim=True)

    def clip_gradients(self, squared_norm: Tensor, limit: float) -> None:
        gradients = [shard.gradient for shard in self.trainable]
        torch._foreach_mul_(gradients, (limit / squared_norm.sqrt()).clamp(max=1).to(gradients[0].dtype))

    def zero_gradients(self) -> None:
        if self._kept:
            torch._foreach_zero_(self._kept)
            return
        for shard in self.trainable:
            shard.parameter.grad = None

    def gather(self, shards: Sequence[Shard], values: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return whole tensors by name, on every rank, from `values` that are laid out like `shards`."""
        whole = {}
        for shard, value in zip(shards, values, strict=True):
            tensor = value.new_zeros(shard.shape.numel())
            tensor[shard.start : shard.stop] = value
            if self.shard_count > 1:
                dist.all_reduce(tensor, group=self.copy_group)
            whole[shard.name] = tensor.view(shard.shape)
        return whole
