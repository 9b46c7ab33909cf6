"""The native engine gives what autograd does in float64, and its reader survives any file."""

import contextlib
import dataclasses
import functools
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.io import read

import mlip
from mlip.core.conditions import Conditions, LoneAtom, State
from mlip.core.registry import ARCHITECTURES
from mlip.graph.batch import build_batch
from mlip.inference.engine import System
from mlip.inference.native import engine as native
from mlip.inference.native.compiler import compiler
from mlip.inference.native.potential_file import potential_file
from mlip.inference.select import select_engine
from mlip.models.file.model_file import ModelFile, read_model
from mlip.models.potential import Potential
from mlip.models.spec import ModelSpec
from tests.inference.libraries import needs_compiler
from tests.integrations.tiny import alloy, tiny_model, with_uncertainty
from tests.paths import FIXTURES, ROOT

pytestmark = needs_compiler
OUTPUTS = {"energy", "energies", "forces", "stress", "virials", "descriptors"}
STATES = State(0, 1), State(1, 2)


def random_model(rng):
    settings = {
        "width": rng.choice([1, 3, 8, 16, 20, 33, 70]),
        "layers": rng.integers(1, 5),
        "max_l": rng.integers(1, 4),
    }
    settings = {name: int(value) for name, value in settings.items()}
    arguments = ARCHITECTURES["tesseral"].Arguments(
        "tesseral", cutoff=float(rng.uniform(2.5, 6)), cohesion=rng.random() < 0.7, base_width=8, **settings
    )
    elements = tuple(sorted({1, *rng.choice(np.arange(1, 95), rng.choice([1, 3, 25])).tolist()}))
    conditions = (
        Conditions(("a", "b"), STATES, (LoneAtom(1, 1, 1.0, 2.0, 3.2),)) if rng.random() < 0.5 else Conditions()
    )
    spec = ModelSpec.new(arguments, elements, mean_neighbors=rng.uniform(8, 40), conditions=conditions)
    spec = dataclasses.replace(spec, version=int(rng.integers(1, 4)), energy_scale=rng.uniform(0.5, 2))
    tensors = Potential(spec, seed=int(rng.integers(1000))).state_dict()
    for name, tensor in tensors.items():  # many start at zero
        if name not in ("bonds", "saturation", "knee"):
            tensor += torch.from_numpy(rng.normal(size=tensor.shape)) * (0.03 if "." in name else 1)
    return ModelFile(spec, tensors, {})


def random_frame(rng, elements):
    """Sheared, perhaps thinner than the cutoff, unwrapped, and with atoms close enough to repel each other."""
    grid = np.argwhere(np.ones(rng.integers(1, 4, 3)))
    spacing = rng.uniform(1.9, 3.2)
    cell = (grid.max(0) + 1)[:, None] * spacing * (np.eye(3) + 0.1 * rng.normal(size=(3, 3)))
    atoms = Atoms(rng.choice(elements, len(grid)), cell=cell, pbc=rng.random(3) < 0.7)
    atoms.set_scaled_positions(grid / (grid.max(0) + 1) + rng.integers(-3, 4, grid.shape) * atoms.pbc)
    atoms.positions += rng.uniform(-0.4, 0.4, grid.shape)
    return atoms


def assert_within_rounding(found, expected, name):
    """The engine may be a few hundred roundings from the largest value, as torch in float32 is."""
    size = np.ptp(expected) if name.startswith("energ") else np.abs(expected).max()
    np.testing.assert_allclose(found, expected, atol=3e-5 * (1 + size), rtol=0, err_msg=name)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_model_follows_autograd_on_random_frames(seed, monkeypatch):
    file = random_model(rng := np.random.default_rng(seed))
    spec, lone = file.spec, [Atoms("H"), Atoms("H", cell=[0.93 * file.spec.cutoff, 9, 9], pbc=True)]
    batch = build_batch([*(random_frame(rng, spec.elements) for _ in range(4)), *lone], spec.cutoff)
    if spec.conditions.heads:
        batch = batch.under(0, np.array([STATES[n] for n in (0, 1, 0, 1, 1, 1)], float))
        batch = dataclasses.replace(batch, head=torch.tensor([0, 0, 1, 1, 1, 1]))
    expected, engine = (
        select_engine(file, "cpu", "float64").compute(System(batch), OUTPUTS),
        select_engine(file, "cpu", "float32"),
    )
    monkeypatch.delattr(Potential, "forward")
    found = engine.compute(System(batch), OUTPUTS | {"flux_virials"})
    for name in OUTPUTS:
        assert_within_rounding(found[name], expected[name], name)
    assert_within_rounding(found["flux_virials"].sum(0), expected["virials"].sum(0), "flux")


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(FIXTURES.glob("format-*/tesseral*.safetensors"))],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_each_released_model_runs_natively_or_the_log_says_why_not(path, caplog):
    file, atoms = read_model(path), read(path.parent / "probe.xyz")
    with caplog.at_level("INFO", "mlip"):
        fast, exact = (
            mlip.MLIPCalculator(file, device="cpu", dtype=dtype, head=(file.spec.conditions.heads or [None])[-1])
            for dtype in ("float32", "float64")
        )
    assert isinstance(fast.engine, native.NativeEngine) != bool(file.spec.outputs)
    assert ("runs in torch and not natively, because it" in caplog.text) == bool(file.spec.outputs)
    for name in ("energies", "forces"):
        assert_within_rounding(fast.get_property(name, atoms), exact.get_property(name, atoms), name)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_uncertainty(tiny_model(tmp_path_factory.mktemp("native") / "a.safetensors", name="tesseral", layers=3))


def test_a_calculator_follows_atoms_and_cell_as_they_move(model):
    fast, exact = (
        mlip.MLIPCalculator(model, device="cpu", dtype=one, uncertainty=True) for one in ("float32", "float64")
    )
    atoms = alloy().repeat((2, 2, 1))
    for step in range(8):
        fast.calculate(atoms), exact.calculate(atoms)
        assert fast.results.keys() == exact.results.keys()
        for name, values in exact.results.items():
            assert_within_rounding(fast.results[name], values, name)
        atoms.rattle(0.1, seed=step)
        atoms.set_cell(atoms.cell * 0.99, scale_atoms=True)
    with pytest.raises(mlip.UserError, match="atoms 0 and 1 coincide"):
        fast.calculate(Atoms("Cu2"))


def test_a_frame_that_is_too_large_for_the_cache_gives_what_its_cell_does(model):
    calculator = mlip.MLIPCalculator(model, device="cpu")
    assert_within_rounding(
        calculator.get_forces(alloy().repeat(10)), np.tile(calculator.get_forces(alloy()), (1000, 1)), "forces"
    )


def test_threads_change_no_digit(model, monkeypatch):
    engine, system = select_engine(model, "cpu", "float32"), System(build_batch([alloy().repeat((3, 4, 4))], 4.0))
    alone = engine.compute(system, native.OUTPUTS)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for name, values in engine.compute(system, native.OUTPUTS).items():
        np.testing.assert_array_equal(values, alone[name])


def test_without_a_compiler_torch_runs_the_model(model, monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("MLIP_CACHE_DIR", str(tmp_path))  # an engine that is built would be used
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("mlip.inference.select.library", functools.cache(native.library.__wrapped__))
    exact = mlip.load(model, "cpu", "float64").predict(alloy())["forces"]
    for _ in range(2):
        assert_within_rounding(mlip.MLIPCalculator(model, device="cpu").get_forces(alloy()), exact, "forces")
    assert caplog.text.count("slower than it could, because there is no compiler") == 1


def sealed(body):
    return b"MLIPPOT\n" + struct.pack("<II", 1, zlib.crc32(body)) + body


def test_a_damaged_or_foreign_file_is_refused_by_name(model):
    content = potential_file(read_model(model), 0, State())
    extra = struct.pack("<I3sId", 3, b"new", 1, 0.5)
    for damaged, message in {
        b"": "is no potential",
        model.read_bytes(): "is no potential",
        content[:8] + struct.pack("<I", 2) + content[12:]: "is of format 2",
        content[:10]: "it ends too early",
        content[:-1]: "its checksum is wrong",
        content[:999] + bytes([content[999] ^ 1]) + content[1000:]: "its checksum is wrong",
        sealed(content[16:] + extra): "other arrays",  # a term that it would leave out
    }.items():
        with pytest.raises(mlip.UserError, match=message):
            native.OpenPotential(damaged)


def test_no_file_with_a_right_checksum_crashes_the_engine(model):
    body, rng, opened = potential_file(read_model(model), 0, State())[16:], np.random.default_rng(0), 0
    frames, records, start = System(build_batch([alloy()], 4.0)).plain(), [], 0
    while start < len(body):
        (name,) = struct.unpack_from("<I", body, start)
        (count,) = struct.unpack_from("<I", body, start + 4 + name)
        records.append((start, start + 8 + name, start := start + 8 + name + 8 * count))
    odd = [0, 1, -1, 2, 3, 5, 0.5, 118, 65536, 1e-300, 1e-3, 999, 2**31, 1e29, -1e29, np.inf, np.nan]
    for trial in range(1200):
        changed, (first, values, end) = bytearray(body), records[trial % len(records)]
        if (kind := rng.integers(6)) == 0:
            changed[rng.integers(first, values)] = rng.integers(256)
        elif kind == 1:
            del changed[first : end if rng.random() < 0.5 else None]
        elif kind == 2:
            count = int(rng.integers(40))
            changed[values - 4 : end] = struct.pack("<I", count) + rng.choice(odd, count).tobytes()
        else:
            changed[values:end] = np.full((end - values) // 8, rng.choice(odd)).tobytes()
        with contextlib.suppress(mlip.UserError):
            potential = native.OpenPotential(sealed(bytes(changed)))
            potential.add(frames, np.arange(8, dtype=np.int32) % 2, np.zeros((8, 22)), np.zeros((1, 9)), None)
            opened += 1
    assert 200 < opened < 900


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    ["-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -DMLIP_LANES=4", "-DMLIP_LANES=16"],
    ids=["sanitizers, as for NEON", "as for AVX-512"],
)
def test_all_that_holds_with_other_flags(flags):
    environment = os.environ | {"CXX": f"{' '.join(compiler('c++'))} {flags}", "ASAN_OPTIONS": "detect_leaks=0"}
    if "sanitize" in flags:  # Python is not built with them
        libraries = [[*compiler("c++"), f"-print-file-name={name}.so"] for name in ("libasan", "libstdc++")]
        environment["LD_PRELOAD"] = " ".join(subprocess.getoutput(" ".join(one)) for one in libraries)
    command = [sys.executable, "-m", "pytest", "-n0", "-qsx", "-p", "no:cacheprovider", __file__]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-3000:] + result.stderr[-3000:]
