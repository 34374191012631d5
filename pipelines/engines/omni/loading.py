"""Loading weights in the stages' workers, which are other processes and report only that they died."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from torch import Tensor

from pipelines.engines.devices import is_out_of_memory, weights_must_fit
from pipelines.engines.weights import unwrapped
from pipelines.hunyuan.settings import unused_weights
from pipelines.settings import Task

_UNUSED_VARIABLE, _FOLDER_VARIABLE = "GENBATCH_OMNI_UNUSED_WEIGHTS", "GENBATCH_OMNI_FOLDER"


@contextmanager
def in_workers(task: Task, folder: Path) -> Iterator[None]:
    """Start the stages inside this block. One that runs out of memory leaves a note in `folder`."""
    os.environ.update({_UNUSED_VARIABLE: json.dumps(unused_weights(task)), _FOLDER_VARIABLE: str(folder)})
    try:
        yield
    except Exception:
        for name, stage in task.stages.items():
            if (note := folder / f"{name}.out-of-memory").exists():
                advice = f"Each stage holds its own copy. List more devices in {name}.devices, "
                advice += "" if stage.quantization else f"set {name}.quantization=fp8, "
                advice += "or share one copy with ar.engine=native dit.engine=native."
                with weights_must_fit(f"{name}.model={stage.model}", advice):
                    raise MemoryError(note.read_text()) from None
        raise


@contextmanager
def noting_out_of_memory(stage: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            Path(os.environ[_FOLDER_VARIABLE], f"{stage}.out-of-memory").write_text(str(error))
        raise


def with_plain_names(load_weights: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a model's `load_weights`, so that it meets no trainer's prefix and no weight declared unused."""

    @wraps(load_weights)
    def load(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
        unused = tuple(json.loads(os.environ[_UNUSED_VARIABLE]))
        plain = ((unwrapped(name), tensor) for name, tensor in weights)
        return load_weights(model, ((name, tensor) for name, tensor in plain if not name.startswith(unused)))

    return load
