"""What every engine must satisfy. Add a new one to `ENGINES`."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from ase import Atoms

from mlip.core.conditions import State
from mlip.core.outputs import UNCERTAINTIES, USUAL, output_of
from mlip.graph.batch import build_batch
from mlip.inference import chunks
from mlip.inference.eager import CompiledEngine, EagerEngine
from mlip.inference.engine import Engine, System
from mlip.inference.native.engine import NativeEngine
from mlip.inference.select import select_engine
from mlip.inference.uncertainty import UncertaintyEngine
from mlip.integrations.structure import NeighborLists, Structure
from mlip.models.file.model_file import read_model
from tests.inference.libraries import needs_compiler
from tests.integrations.tiny import alloy, tiny_model, with_uncertainty

CPU = torch.device("cpu")
CHUNKING = 10**8  # bytes for an edge, so that no frame fits


def eager(file):
    return EagerEngine(file, "float32", CPU)


def compiled(file):
    engine = CompiledEngine(eager(file), USUAL | {"descriptors"})
    assert engine.compiled
    return engine


ENGINES = {
    "eager": eager,
    "compiled": compiled,
    "native": lambda file: NativeEngine(eager(file), file),
    "chunked": lambda file: chunks.ChunkedEngine(eager(file), CHUNKING),
    "committee": lambda file: select_engine([file, file], "cpu", "float32", uncertainty=True),
}
MARKS = {"native": needs_compiler, "compiled": pytest.mark.slow}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return read_model(with_uncertainty(tiny_model(tmp_path_factory.mktemp("engines") / "a", name="tesseral", layers=1)))


@pytest.fixture(scope="module", params=[pytest.param(name, marks=MARKS.get(name, ())) for name in ENGINES])
def engine(request, file):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mlip.models.compile.compiled.BACKEND", "eager")  # the same graph, without Inductor's minute
        engine = ENGINES[request.param](file)
        yield engine if engine.capabilities.outputs >= UNCERTAINTIES else UncertaintyEngine(engine, file)


@pytest.fixture(scope="module")
def exact(file):
    return select_engine(file, "cpu", "float64", uncertainty=True)


def systems(engine):
    capabilities, crystal = engine.capabilities, alloy().repeat((2, 1, 1))
    yield Structure(crystal, NeighborLists(capabilities), 0, State(), crystal.get_volume())
    for frames in ([crystal], [alloy(1), Atoms("H"), Atoms("OH", [(0, 0, 0), (0, 0, 0.5)])], [Atoms("H")]):
        yield System(build_batch(frames, capabilities.reach.cutoff))


def test_it_says_what_it_can_do(engine):
    capabilities = engine.capabilities
    assert isinstance(engine, Engine) and capabilities.outputs >= USUAL | {"virials"}
    assert (capabilities.elements, capabilities.reach.cutoff, capabilities.reach.depth) == ((1, 8, 29, 79), 4.0, 1)


@pytest.mark.parametrize(
    "asked", [USUAL, {"energy"}, {"forces", "virials"}, USUAL | UNCERTAINTIES], ids=lambda one: "+".join(sorted(one))
)
def test_it_gives_the_outputs_that_are_asked_for_with_their_declared_rows(engine, exact, asked):
    for system in systems(engine):
        found, expected, batch = engine.compute(system, asked), exact.compute(system, asked), system.batch
        for name in asked:
            assert len(found[name]) == len(batch.numbers if output_of(name).per_atom else batch.sizes)
            np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-4, err_msg=name)


def test_the_results_of_disjoint_owners_add_up_to_the_whole(engine):
    batch = build_batch([alloy()], engine.capabilities.reach.cutoff)
    mine = torch.arange(len(batch.numbers)) < 3
    whole, *parts = (engine.compute(System(replace(batch, owned=owned)), USUAL) for owned in (None, mine, ~mine))
    for name in USUAL:
        np.testing.assert_allclose(sum(part[name] for part in parts), whole[name], atol=1e-4, err_msg=name)


def test_a_pickled_copy_gives_the_same(engine):
    system, twin = next(systems(engine)), pickle.loads(pickle.dumps(engine))
    np.testing.assert_array_equal(twin.compute(system, USUAL)["forces"], engine.compute(system, USUAL)["forces"])
