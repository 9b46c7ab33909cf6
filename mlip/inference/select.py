"""Choose how a model is run."""

from collections.abc import Iterable
from typing import Any

from mlip.core.errors import UserError
from mlip.core.outputs import USUAL
from mlip.inference.chunks import ChunkedEngine, bytes_per_edge
from mlip.inference.committee import Committee
from mlip.inference.eager import CompiledEngine, EagerEngine
from mlip.inference.engine import Engine
from mlip.inference.native.engine import NativeEngine, library
from mlip.inference.native.potential_file import runs_natively
from mlip.inference.uncertainty import UncertaintyEngine
from mlip.models.file.model_file import ModelFile, read_model
from mlip.system.devices import choose_device


def select_engine(
    models: Any, device: object, dtype: object, compile: bool = False, uncertainty: bool = False, native: bool = True
) -> Engine:
    """Return the fastest engine for what `model_files` takes. An `Engine` is returned as it is.

    Several models are a committee. With `uncertainty`, each must have one, and the engine can be asked for it.
    Without `native`, it runs in torch and needs no compiler.
    """
    if isinstance(models, Engine):
        return models
    precision, chosen = str(dtype).removeprefix("torch."), choose_device(str(device))
    if precision not in ("float32", "float64"):
        raise UserError(f"dtype={dtype!r} is not possible; allowed: 'float32', 'float64'")
    files = model_files(models)
    for file in files if uncertainty else ():
        file.needed_uncertainty()  # before minutes are spent on compiling
    native = native and (precision, chosen.type) == ("float32", "cpu")

    def of_one_model(file: ModelFile) -> Engine:
        """Wrap the eager engine in each faster one that applies. Each hands on the systems that it cannot take."""
        eager = EagerEngine(file, precision, chosen)
        engine: Engine = eager
        is_native = native and runs_natively(file.spec) and bool(library())
        if compile and not is_native:  # which is faster
            engine = CompiledEngine(eager, USUAL | {"descriptors"} if uncertainty else USUAL)
        if file.spec.reach.can_be_chunked:
            engine = ChunkedEngine(engine, bytes_per_edge(file.spec, precision))
        if is_native:
            engine = NativeEngine(engine, file)
        return UncertaintyEngine(engine, file) if uncertainty else engine

    engines = list(map(of_one_model, files))
    return Committee(engines) if len(engines) > 1 else engines[0]


def model_files(models: Any) -> list[ModelFile]:
    """Return the files of one model or of several, each a path, a `Model` or a `ModelFile`."""
    listed = [models] if isinstance(models, str) or not isinstance(models, Iterable) else list(models)
    if not listed:
        raise UserError("the list of models is empty; give a model file, a run folder or a checkpoint folder")
    files = [getattr(model, "_file", model) for model in listed]
    return [file if isinstance(file, ModelFile) else read_model(file) for file in files]
