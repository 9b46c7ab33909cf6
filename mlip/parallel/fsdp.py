"""Adapt FSDP v1 and v2 to a model that runs a backward pass, for its forces, inside its forward pass."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh

from mlip.config.schema import ParallelConfig
from mlip.graph.batch import Batch
from mlip.models.potential import Potential, Prediction
from mlip.parallel.strategy import Strategy
from mlip.parallel.world import World

_CONTAINERS = nn.ModuleList, nn.ModuleDict  # they are never called, so FSDP would never gather them


class _Fsdp(Strategy):
    def __init__(
        self, potential: Potential, world: World, config: ParallelConfig, gather_in_bf16: bool, root: nn.Module
    ) -> None:
        self.config = config
        self.dtypes: dict[str, Any] = {}
        if gather_in_bf16:
            self.dtypes = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
        super().__init__(potential, world, config.shard_count(world.size, world.ranks_on_node), root)

    def _mesh(self, replicated: bool) -> DeviceMesh:
        """Return a mesh of groups that are made here: those of `init_device_mesh` would have torch's own timeout."""
        world, kind = self.world, self.world.device.type
        if not replicated:
            return DeviceMesh.from_group(dist.new_group(timeout=world.timeout), kind)
        ranks = torch.arange(world.size).view(-1, self.shard_count)
        groups = [dist.new_subgroups_by_enumeration(rows.tolist(), world.timeout)[0] for rows in (ranks.T, ranks)]
        return DeviceMesh.from_group(groups, kind, ranks, mesh_dim_names=("replicate", "shard"))

    def accumulate(self, loss: Tensor) -> None:
        # FSDP averages over ranks. It reduces after every micro-batch, so that gradients stay sharded.
        (loss * self.world.size).backward()

    def reduce(self, numbers: Tensor) -> Tensor:
        # FSDP has summed the gradients during the backward pass.
        return self.world.sum(torch.cat([numbers, self._squared_norm() * (self.shard_count / self.world.size)]))


class Fsdp1(_Fsdp):
    """FSDP v1 is exact because the force pass runs inside the root's forward; see `Potential.forward`."""

    def _wrap(self, potential: Potential, root: nn.Module) -> tuple[nn.Module, dict[str, nn.Parameter]]:
        parameters = dict(potential.named_parameters())  # use_orig_params keeps these objects
        units = set(sharding_units(potential, self.config))
        policies = fsdp.ShardingStrategy
        if self.shard_count == 1:
            policy = policies.NO_SHARD
        elif self.shard_count < self.world.size:
            policy = policies.HYBRID_SHARD
        else:
            policy = policies.SHARD_GRAD_OP if self.config.sharding == "grad_op" else policies.FULL_SHARD
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # NO_SHARD is deprecated in favour of DDP
            module = fsdp.FullyShardedDataParallel(
                root,
                sharding_strategy=policy,
                auto_wrap_policy=lambda module, recurse, nonwrapped_numel: recurse or module in units,
                mixed_precision=fsdp.MixedPrecision(**self.dtypes, cast_root_forward_inputs=False),
                device_id=self.world.device,
                device_mesh=self._mesh(replicated=policy is policies.HYBRID_SHARD),
                use_orig_params=True,
            )
        for unit in fsdp.FullyShardedDataParallel.fsdp_modules(module):
            if (flat := unit._flat_param) is not None and not flat.requires_grad:
                unit.module.register_forward_pre_hook(functools.partial(_keep_gathered, flat))
        return module, parameters


def _keep_gathered(flat_parameter: Any, *_: Any) -> None:
    """Stop FSDP v1 from freeing a frozen unit once its inputs have gradients, which the force pass gives too early.

    Without that hook the unit is freed when the real backward pass ends.
    """
    flat_parameter._post_backward_hook_state[-1].remove()


class Fsdp2(_Fsdp):
    """FSDP takes the force pass for the step's backward pass and frees weights that the real one still needs.

    Where weights should stay gathered, we hold them through the forward. Otherwise we note which unit each
    saved tensor belongs to, and gather that unit again when autograd asks for the tensor.
    """

    def _wrap(self, potential: Potential, root: nn.Module) -> tuple[nn.Module, dict[str, nn.Parameter]]:
        self.units: list[Any] = sharding_units(potential, self.config)
        self.frees_units = self.config.sharding in ("full", "hybrid") and self.shard_count > 1 and bool(self.units)
        self.unit_of_storage: dict[int, Any] = {}
        self.gathered_unit: Any = None
        mesh = self._mesh(replicated=self.shard_count < self.world.size)
        precision = fsdp.MixedPrecisionPolicy(**self.dtypes, cast_forward_inputs=False)
        for unit in [*self.units, root]:
            frees = self.frees_units and unit is not root
            fsdp.fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=frees)
            if frees:
                unit.register_forward_pre_hook(self._note_storages)
        return root, dict(potential.named_parameters())

    def predict(self, batch: Batch) -> Prediction:
        if not self.frees_units:
            with self._held(recurse=True):
                return self.module(batch)
        with self._held(recurse=False), torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            return self.module(batch)

    @contextlib.contextmanager
    def _held(self, recurse: bool) -> Iterator[None]:
        root: Any = self.module
        root.set_reshard_after_backward(False, recurse=recurse)
        try:
            with warnings.catch_warnings():
                if not isinstance(root, Potential):  # compiled stages return views, which nothing changes in place
                    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
                yield
        finally:
            # Left off, the next step would run on the gathered weights of this one.
            root.set_reshard_after_backward(True, recurse=recurse)

    def _note_storages(self, unit: nn.Module, _: Any) -> None:
        # Runs after FSDP's own hook, so the unit's weights are gathered. Those of units inside it are still sharded.
        for parameter in unit.parameters():
            if type(parameter) is nn.Parameter:
                self.unit_of_storage.setdefault(parameter.untyped_storage()._cdata, unit)

    def _pack(self, tensor: Tensor) -> tuple[Tensor, Any]:
        # Detached, because a saved output that pointed at its own node would keep the graph alive.
        return tensor.detach(), self.unit_of_storage.get(tensor.untyped_storage()._cdata)

    def _unpack(self, packed: tuple[Tensor, Any]) -> Tensor:
        tensor, unit = packed
        if unit is not None:
            if self.gathered_unit not in (None, unit):
                self.gathered_unit.reshard()
            self.gathered_unit = unit
            unit.unshard()
        return tensor


def sharding_units(potential: Potential, config: ParallelConfig) -> list[nn.Module]:
    """Return what FSDP gathers and frees as one: the units below the root, children before their parents."""
    blocks = set(getattr(potential.backbone, "blocks", ())) if config.wrap == "block" else set()
    # FSDP v1 flattens a unit into one tensor, so trainable weights cannot share one with frozen ones.
    partly_frozen = not all(parameter.requires_grad for parameter in potential.parameters())
    units: list[nn.Module] = []

    def visit(module: nn.Module) -> int:
        """Return the number of parameters that `module` leaves to its parent's unit."""
        own = list(module.parameters(recurse=False))
        count = sum(parameter.numel() for parameter in own) + sum(map(visit, module.children()))
        large = config.wrap == "size" and count >= config.min_parameters and not isinstance(module, _CONTAINERS)
        trainable_leaf = partly_frozen and any(parameter.requires_grad for parameter in own)
        if count and (module in blocks or large or trainable_leaf):
            units.append(module)
            return 0
        return count

    for child in (*potential.backbone.children(), *potential.modules_beside_backbone()):
        visit(child)
    return units
