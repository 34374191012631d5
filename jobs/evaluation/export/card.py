"""The dataset card. It may be published, so it shows only names and numbers."""

import json
import re
from collections.abc import Iterator
from textwrap import indent
from typing import Any

import pyarrow as pa
import yaml

from jobs.evaluation.export.layout import PICTURE, Written
from jobs.evaluation.export.samples import Samples
from jobs.store import progress_of
from prompt_utils.redaction import without_secrets

_NOT_SHOWN = "(not shown)"
_NAME = re.compile(r"[\w.+:=@-]{1,100}")
_HUB_ID = r"[A-Za-z0-9][\w.-]*/[\w.-]+"
_PINNED = re.compile(rf"{_HUB_ID}@[0-9a-f]{{40}}[\w./:-]*")
_MAY_BE_PATHS = (".model", ".revision", ".lora", ".weights", ".controlnet")
# The endings of the settings whose text is a name. Any other may be the user's own words, however short.
_HOLD_NAMES = (
    *_MAY_BE_PATHS,
    *("modality", "bot_task", "topology", ".image_format"),
    *(".engine", ".dtype", ".quantization", ".size", ".scheduler"),
    *(".contents", ".encoding", ".format", ".split", ".subset", "_column"),
)
# A key of the input that looks like a path, a URL or an assignment. `eval/loss` does not.
_PATH_LIKE = re.compile(r"^[/~.]|/.*[/.]|[\\=]")
_DTYPES = {PICTURE: "image", pa.json_(): "json", pa.float32(): "float32", pa.float64(): "float64"}


def card_of(samples: Samples, written: Written) -> str:
    manifest, progress = samples.run.manifest, progress_of(samples.run, audit=False)
    header: dict[str, Any] = {
        "tags": ["synthetic", "genbatch"],
        "configs": [
            {"config_name": "default", "data_files": [{"split": "train", "path": written.data_files}]}
        ],
    }
    if written.schema is not None and not _names_a_path(written.schema):
        header["dataset_info"] = {"features": _features(written.schema)}
    settings = dict(sorted(_shown_settings(without_secrets(manifest.settings))))
    models = " and ".join(
        dict.fromkeys(f"`{text}`" for key, text in settings.items() if key in ("ar.model", "dit.model"))
    )
    counts = [
        f"The run has done {progress.done:,} of {progress.wanted:,} samples, {manifest.samples:,} a prompt.",
        f"This export has {samples.amount}.",
        *samples.describe(),
    ]
    cost = "The run did not record it."
    if progress.device_seconds:
        cost = f"The run took {progress.device_seconds / 3600:,.5f} device-hours"
        cost += f" and wrote {progress.output_tokens:,} tokens" * bool(progress.output_tokens)
        cost += "".join(f", on {name}" for name in sorted(filter(None, samples.device_names))) + "."
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {manifest.settings['modality']} samples{models and f' from {models}'}",
        f"Generated with genbatch {manifest.versions.get('genbatch', '')}, and exported as `{samples.name}`.",
        *("## Counts", indent("\n".join(counts), "    ")),
        *("## Cost", cost),
        *("## Settings", indent("\n".join(f"{key}={text}" for key, text in settings.items()), "    ")),
    ]
    return "\n\n".join(sections) + "\n"


def _shown_settings(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if name.endswith("files") or not _NAME.fullmatch(name):
            continue
        if isinstance(value, dict):
            yield from _shown_settings(value, f"{prefix}{name}.")
        else:
            yield prefix + name, _shown(prefix + name, value)


def _shown(key: str, value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(_shown(key, item) for item in value)}]"
    if value is None or isinstance(value, int | float):
        return json.dumps(value)
    # An engine's options may be anything, such as headers.
    if ".options." in key or not key.endswith(_HOLD_NAMES) or not isinstance(value, str):
        return _NOT_SHOWN
    if _PINNED.fullmatch(value) or (key.endswith(".model") and re.fullmatch(_HUB_ID, value)):
        return value
    if key.endswith(_MAY_BE_PATHS):
        value = re.split(r"[/\\]", value.rstrip("/"))[-1]
    return value if _NAME.fullmatch(value) else _NOT_SHOWN


def _features(fields: pa.Schema | pa.StructType) -> list[dict[str, Any]]:
    """As `datasets` reads them from a card. Without them, it takes its types from the first rows."""
    return [{"name": field.name, **_feature(field.type)} for field in fields]


def _feature(kind: pa.DataType) -> dict[str, Any]:
    if kind in _DTYPES or not pa.types.is_nested(kind):
        return {"dtype": _DTYPES.get(kind, str(kind))}
    if pa.types.is_list(kind):
        return {"list": _feature(kind.value_type)}
    return _feature(pa.json_()) if _names_a_path(kind) else {"struct": _features(kind)}


def _names_a_path(fields: pa.Schema | pa.StructType) -> bool:
    return any(_PATH_LIKE.search(field.name) for field in fields)
