"""Read one model's weights, under whatever names their trainer gave them, and check every one."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from safetensors.torch import save_file
from transformers.modeling_utils import load_state_dict

from pipelines.engines.diffusers.weight_files import CONFIG, STEM
from pipelines.engines.weights import read_headers, require_all_weights, unwrapped
from prompt_utils.errors import SettingsError

Tensors = dict[str, torch.Tensor]
Convert = Callable[[Tensors], Tensors]  # To diffusers' layout. It drops what it does not know.


@contextmanager
def as_diffusers_folder(
    cls: Any, config: Mapping[str, Any], files: Sequence[Path], what: str, unused: Sequence[str]
) -> Iterator[Path]:
    """A temporary folder for `from_pretrained`. It links to the files, unless their weights need renaming."""
    headers = read_headers(files)
    is_quantized = "quantization_config" in config  # Its names and shapes are the quantizer's to check.
    convert = None if is_quantized else _checked_conversion(cls, config, headers, what, unused)
    with TemporaryDirectory(prefix="genbatch-") as name:
        folder = Path(name)
        (folder / CONFIG).write_text(json.dumps(config))
        if convert or files[0].suffix != ".safetensors":
            saved = {name: tensor for file in files for name, tensor in load_state_dict(str(file)).items()}
            tensors = convert(saved) if convert else saved
            save_file({name: tensors[name].contiguous() for name in tensors}, folder / f"{STEM}.safetensors")
        else:
            _link_as_shards(files, folder)
        yield folder


def _link_as_shards(files: Sequence[Path], folder: Path) -> None:
    shards: dict[str, str] = {}
    for number, file in enumerate(files, 1):
        link = folder / f"{STEM}{f'-{number:05}-of-{len(files):05}' * (len(files) > 1)}.safetensors"
        link.symlink_to(file.absolute())
        shards |= dict.fromkeys(read_headers([file]) if len(files) > 1 else (), link.name)
    if shards:
        index = {"metadata": {}, "weight_map": shards}
        (folder / f"{STEM}.safetensors.index.json").write_text(json.dumps(index))


def _checked_conversion(
    cls: Any, config: Mapping[str, Any], headers: Tensors, what: str, unused: Sequence[str]
) -> Convert | None:
    """None if the names are right as they are. Only the files' headers are read."""
    model = _empty_model(cls, json.dumps(config))
    wanted = model.state_dict()
    convert = _without_prefix(_likeliest_prefix(headers, wanted, unused))
    given = convert(headers)
    dropped = {name for name in headers if not convert({name: headers[name]})}
    if wanted.keys() - given.keys():
        with suppress(Exception):  # Each converter fails in its own way on a layout that it does not know.
            original = _from_original_layout(model)
            converted, ignored = _traced(original, headers)
            if len(wanted.keys() & converted.keys()) > len(wanted.keys() & given.keys()):
                convert, given, dropped = original, converted, ignored
    if wanted.keys().isdisjoint(given) and any("lora" in name for name in headers):
        raise SettingsError(f"{what} is a LoRA. Give it as dit.lora.")
    report = {
        "missing_keys": wanted.keys() - given.keys(),
        "unexpected_keys": dropped | (given.keys() - wanted.keys()),
        "mismatched_keys": [
            [name] for name in wanted.keys() & given if wanted[name].shape != given[name].shape
        ],
    }
    require_all_weights(report, model, what=what, stage="dit", unused=unused)
    if headers.keys() == wanted.keys():
        return None
    return lambda tensors: {name: tensor for name, tensor in convert(tensors).items() if name in wanted}


@functools.cache
def _empty_model(cls: Any, config_json: str) -> Any:
    """Without its weights. A sweep's checkpoints all have the same one."""
    config = json.loads(config_json)
    with torch.device("meta"):
        # A moving average's config also holds its decay and the like.
        return cls.from_config({name: config[name] for name in cls._get_init_keys(cls) & config.keys()})


def _likeliest_prefix(names: Collection[str], wanted: Collection[str], unused: Sequence[str]) -> str:
    """Such as `unet.` or `model.diffusion_model.`. Of two copies, it is the one not called unused."""
    counts = Counter({"": 0})
    for name in map(unwrapped, names):
        starts = [0, *(at + 1 for at, character in enumerate(name) if character == ".")]
        counts.update(name[:start] for start in starts if unwrapped(name[start:]) in wanted)
    return min(counts, key=lambda each: (-counts[each], each.startswith(tuple(unused)), "ema" in each, each))


def _without_prefix(prefix: str) -> Convert:
    return lambda tensors: {
        unwrapped(plain.removeprefix(prefix)): tensor
        for name, tensor in tensors.items()
        if (plain := unwrapped(name)).startswith(prefix)
    }


def _from_original_layout(model: Any) -> Convert:
    """That of the model's makers, which ComfyUI and Kohya's trainers keep."""
    convert = SINGLE_FILE_LOADABLE_CLASSES[type(model).__name__]["checkpoint_mapping_fn"]
    return lambda tensors: convert(
        checkpoint={unwrapped(name): tensor for name, tensor in tensors.items()}, config=model.config
    )


def _traced(convert: Convert, headers: Tensors) -> tuple[Tensors, set[str]]:
    """What it makes, and what it drops. It splits and joins tensors, so autograd is asked which arrive."""
    with torch.enable_grad():
        inputs = {name: tensor.float().detach().requires_grad_() for name, tensor in headers.items()}
        outputs = convert(inputs)
        torch.autograd.backward([tensor.sum() for tensor in outputs.values()])
    return outputs, {name for name, tensor in inputs.items() if tensor.grad is None}
