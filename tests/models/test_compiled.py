import pytest
import torch

from mlip.data.batch import build_batch
from mlip.data.padding import padded
from mlip.models.compiled import CompiledPotential
from mlip.registry import ARCHITECTURES
from tests.models.test_contract import CUTOFF, geometries, make
from tests.samples import difference


def gradients(potential, structures, shape=None):
    potential.zero_grad()
    batch = build_batch(structures, CUTOFF)
    result = potential(padded(batch, 1, shape) if potential.compiled else batch)
    result = {
        name: values[: len(batch.values.get(name, batch.numbers if name == "forces" else batch.sizes))]
        for name, values in result.items()
    }
    (result["energy"].sum() + result["forces"].square().sum() + result["stress"].square().sum()).backward()
    return {"forces": result["forces"].detach()} | {name: tensor.grad for name, tensor in potential.named_parameters()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "aot_eager") for name in ARCHITECTURES.built_in), ("painn", "inductor")]
)
def test_one_compiled_graph_gives_eager_gradients_for_any_shape(name, backend):
    torch.compiler.reset()
    eager, compiled = (make(name, layers=2).train() for _ in range(2))
    compiled.compiled = CompiledPotential(compiled, backend=backend)
    with torch.compiler.set_stance("fail_on_recompile"):
        for structures in (geometries(), geometries()[4:6], geometries()[:1], geometries()[6:7]):
            expected = gradients(eager, structures)
            scale = max(1, *(float(tensor.abs().max()) for tensor in expected.values()))
            assert difference(gradients(compiled, structures), expected) < 1e-11 * scale


def test_a_graph_that_the_compiler_got_wrong_is_refused():
    def miscompile(graph, inputs):
        return lambda *arguments: [output * 1.01 for output in graph(*arguments)]

    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="does not give the model's energies and gradients"):
        CompiledPotential(make("schnet", layers=1).train(), backend=miscompile)
