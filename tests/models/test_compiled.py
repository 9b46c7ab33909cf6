"""Padding and compiling change no result. The tests of Inductor share this file, and so its prepared C++ headers."""

from unittest import mock

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import molecule

from mlip import MLIPCalculator
from mlip.core.registry import ARCHITECTURES
from mlip.graph.batch import build_batch
from mlip.graph.padding import Shape, padded
from mlip.models.compile.compiled import CompiledPotential
from mlip.models.compile.tracing import trace
from mlip.models.potential import Potential
from mlip.nn.lora import add_adapters
from tests.integrations.tiny import alloy, tiny_model
from tests.models.potentials import CUTOFF, geometries, make
from tests.samples import difference

BACKEND = "mlip.models.compile.compiled.BACKEND"
SHAPES = Shape(9, 40, 200, 4), Shape(12, 30, 51, 16)
GROUPS = geometries(), geometries()[4:6], geometries()[:1], geometries()[6:7]


def results(potential, structures, pad=lambda batch: batch, compiled=None):
    """Return those of the real atoms and frames, with the gradients of a loss on them."""
    potential.zero_grad()
    batch = build_batch(structures, CUTOFF)
    found = (compiled or potential)(pad(batch))
    found = {name: found[name][: len(batch.sizes)] for name in ("energy", "stress")} | {
        "forces": found["forces"][: len(batch.numbers)]
    }
    (found["energy"].sum() + found["forces"].square().sum() + found["stress"].square().sum()).backward()
    found["energy"] = found["energy"] * 1e-3  # it holds reference energies of 10⁶ eV
    gradients = {name: tensor.grad for name, tensor in potential.named_parameters()}
    return {name: values.detach() for name, values in (found | gradients).items()}


def assert_same(found, expected):
    scale = max(1, *(float(tensor.abs().max()) for name, tensor in expected.items() if name != "energy"))
    assert difference(found, expected) < 1e-11 * scale


@pytest.mark.parametrize("name", ARCHITECTURES.built_in)
def test_padding_changes_no_result(name):
    potential = make(name, layers=2).train()
    for structures in GROUPS:
        expected = results(potential, structures)
        for shape in (None, *SHAPES):
            assert_same(results(potential, structures, lambda batch, shape=shape: padded(batch, 1, shape)), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "in_rows", "backend"),
    [("tesseral", True, "inductor"), ("painn", False, "aot_eager")],
)
def test_one_compiled_graph_gives_eager_gradients_for_any_shape(name, in_rows, backend, monkeypatch):
    monkeypatch.setattr(BACKEND, backend)
    torch.compiler.reset()
    eager, potential = (make(name, layers=2).train() for _ in range(2))
    compiled = CompiledPotential(potential, in_rows=in_rows)
    with torch.compiler.set_stance("fail_on_recompile"):
        for structures in GROUPS:
            for shape in SHAPES if in_rows else [None]:
                found = results(potential, structures, lambda batch, shape=shape: padded(batch, 1, shape), compiled)
                assert_same(found, results(eager, structures))


@pytest.mark.slow
def test_a_calculator_that_inductor_compiled_gives_the_same_results_at_any_size(tmp_path, caplog):
    """The graph calls the long-range sum of electrostatics, which stays outside it."""
    torch.compiler.reset()
    model = tiny_model(tmp_path / "model.safetensors", layers=1, electrostatics=True)
    eager, compiled = (MLIPCalculator(model, dtype="float64", compile=wanted) for wanted in (False, True))
    assert "not compiling" not in caplog.text
    with torch.compiler.set_stance("fail_on_recompile"):
        for atoms in (alloy(), alloy().repeat((2, 1, 3)), molecule("H2O"), Atoms("O")):
            eager.calculate(atoms)
            with mock.patch.object(Potential, "forward", None):
                compiled.calculate(atoms)
            # The stresses come last: asking for them repeats the calculation uncompiled.
            for name, expected in sorted(eager.results.items(), key=lambda item: item[0] == "stresses"):
                np.testing.assert_allclose(compiled.get_property(name, atoms), expected, rtol=0, atol=1e-10)


@pytest.mark.slow
def test_adapters_reach_the_compiled_graph(monkeypatch):
    monkeypatch.setattr(BACKEND, "eager")
    torch.compiler.reset()
    potential = make("tesseral", layers=1).train()
    add_adapters(potential.backbone, 2)
    for name, parameter in potential.named_parameters():
        parameter.data += 0.1 * name.endswith("up")
    expected = results(potential, GROUPS[0])
    compiled = CompiledPotential(potential)
    assert_same(results(potential, GROUPS[0], lambda batch: padded(batch, 1), compiled), expected)


@pytest.mark.slow
def test_a_graph_that_the_compiler_got_wrong_is_refused(monkeypatch):
    def miscompile(graph, inputs):
        return lambda *arguments: [output * 1.01 for output in graph(*arguments)]

    torch.compiler.reset()
    monkeypatch.setattr(BACKEND, miscompile)
    with pytest.raises(RuntimeError, match="does not give the model's energies and gradients"):
        CompiledPotential(make("schnet", layers=1).train())


def test_code_that_fixes_a_size_is_refused_before_a_batch_of_another_size_meets_it():
    with pytest.raises(RuntimeError, match="fixes a size of the batch"):
        trace(lambda given: {"y": given["x"] / len(given["x"])}, {"x": torch.ones(7)}, [7], {})
