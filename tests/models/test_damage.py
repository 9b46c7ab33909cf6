"""A model file is refused with its fault, or it computes finite numbers."""

import contextlib
import functools
import math
import signal

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from mlip.core.errors import UserError
from mlip.graph.batch import build_batch
from mlip.models.file.model_file import read_model
from tests.models.files import ABSENT, metadata, write
from tests.paths import FIXTURES

NAMES = ("tesseral", "painn", "schnet")
FILES = [FIXTURES / f"format-{number}/{name}.safetensors" for number in (1, 2) for name in NAMES]
FILES += [FIXTURES / "format-2-tesseral-2/tesseral.safetensors", FIXTURES / "format-3/schnet.safetensors"]
NUMBERS = [0, -1, 1, 2, 5, 10, 19.9, 64, 100, 1000, 10**6, 10**9, 1e12, 10**400, 1e300, 0.002, 0.01, 1e-12, 1e-300]
OTHERS = [math.nan, math.inf, -math.inf, ABSENT, None, True, "", "energy", "3", [], [1], ["forces"], {}, {"a": 1}]


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), [])


def places(values, above=()):
    """Of the radii only copper's, and of the provenance only the top level."""
    for key, value in values.items() if isinstance(values, dict) else enumerate(values):
        if above[-1:] != ("radii",) or key == 29:
            yield *above, key
        if isinstance(value, dict | list) and above != ("provenance",):
            yield from places(value, (*above, key))


@contextlib.contextmanager
def within(seconds):
    before = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it hangs"))
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("source", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_no_metadata_gives_a_hang_a_traceback_or_nan(source, tmp_path):
    values = st.sampled_from(NUMBERS) | st.sampled_from([*OTHERS, nested(100)]) | st.floats(0, 20)
    probe = ase.io.read(source.parent / "probe.xyz")

    @settings(max_examples=20, derandomize=True, deadline=None, database=None)
    @given(st.dictionaries(st.sampled_from(list(places(metadata(source)))), values, min_size=1, max_size=2))
    def check(changes):
        with within(20):
            try:
                model = read_model(write(tmp_path / "model.safetensors", source, changes))
            except UserError:
                return
            element, crystal = model.spec.elements[0], probe.copy()
            crystal.numbers[~(crystal.numbers[:, None] == model.spec.elements).any(1)] = element
            close_pair = Atoms([element] * 3, [(0, 0, 0), (0, 0, 0.8), (0, 0, 30)])
            batch = build_batch([crystal, close_pair], model.spec.cutoff).under(0, np.array([[1.0, 2.0]] * 2))
            try:
                found = model.potential()(batch)
            except UserError as error:
                assert "needs a mesh" in str(error)
                return
        assert all(found[name].isfinite().all() for name in ("energy", "forces", "stress"))

    check()


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("arguments.cutoff", 0, "arguments.cutoff=0 is not possible"),
        ("statistics.energy_scale", math.nan, "energy_scale=nan is not possible"),
        ("statistics.energy_scale", 0, "energy_scale=0 is not possible"),
        ("statistics.mean_neighbors", -1, "mean_neighbors=-1 is not possible"),
        ("elements", [], "at least one atomic number"),
        ("elements", [29, 29], "none twice"),
        ("elements", [29, -1], "each item a whole number of at least 1 and at most 118"),
        ("elements", [29, "Au"], "each item a whole number"),
        ("constants.envelope.order", -2, "constants.envelope.order=-2"),
        ("constants.basis", 8, "allowed: the keys count, scale, full_orders"),
        ("terms.repulsion.rates", [1.0], "must have one length"),
        ("terms.repulsion.radii", [1.0] * 30, "a value for each atomic number"),
        ("terms.network", ABSENT, "terms.network is missing"),
        ("format_version", 0, "format_version=0"),
        ("architecture_version", math.nan, "architecture_version=nan"),
        ("provenance.fingerprints", 3, "provenance.fingerprints must be an object"),
        ("provenance.note", nested(40), "nested beyond the limit of 32"),
    ],
)
def test_a_refusal_names_the_value(place, value, message, tmp_path):
    path = write(tmp_path / "bad.safetensors", FILES[3], {tuple(place.split(".")): value})
    with pytest.raises(UserError, match=f"bad.safetensors: the model's metadata is damaged .*{message}"):
        read_model(path)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("conditions.heads", ["a", "a"], "nothing twice"),
        ("conditions.states", [[0, 1], [math.inf, 2]], "finite numbers"),
        ("conditions.lone_atoms", [[7, 29, 0, 2, 1.0]], "one of the model's heads and elements"),
        ("terms.charges", ABSENT, "terms.charges does not go with"),
        ("arguments.electrostatics", False, "terms.electrostatics does not go with"),
    ],
)
def test_a_refusal_names_what_is_wrong_with_the_conditions(place, value, message, tmp_path):
    with pytest.raises(UserError, match=f"metadata is damaged .*{message}"):
        read_model(write(tmp_path / "bad.safetensors", FILES[-1], {tuple(place.split(".")): value}))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("backbone.readout.weight", lambda tensor: tensor * math.nan, "holds NaN or inf"),
        ("reference_energies", lambda tensor: tensor + math.inf, "holds NaN or inf"),
        ("backbone.readout.weight", torch.Tensor.long, "is of type torch.int64"),
        ("reference_energies", torch.Tensor.float, "is of type torch.float32, and must be torch.float64"),
    ],
)
def test_a_refusal_names_the_tensor(name, change, message, tmp_path):
    path = write(tmp_path / "bad.safetensors", FILES[3], tensors={name: change(load_file(FILES[3])[name])})
    with pytest.raises(UserError, match=f"its tensor {name} {message}"):
        read_model(path)


def test_json_too_deep_to_parse_is_refused(tmp_path):
    save_file(load_file(FILES[3]), tmp_path / "bad.safetensors", {"mlip": "[" * 10**6})
    with pytest.raises(UserError, match="nested beyond the limit"):
        read_model(tmp_path / "bad.safetensors")


def test_a_model_of_data_with_no_pairs_opens(tmp_path):
    path = write(tmp_path / "model.safetensors", FILES[3], {("statistics", "mean_neighbors"): 0.0})
    assert read_model(path).spec.mean_neighbors == 0
