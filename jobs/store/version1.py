"""All that is known of format version 1: reading such a run, and upgrading it so that it can go on.

A chunk was a block of rows with all their samples. Unpublished records lay in append-only journals
under `.work/claims/CHUNK/HOLDER/`, and records did not say what they were made from. Scores were
pages of JSON, which an upgrade copies as they are.
"""

import json
import os
import re
import socket
import struct
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from jobs.reader.digest import digest_files
from jobs.store.base import Store
from jobs.store.catalog import PartSummary
from jobs.store.chunks import Chunk, Tier
from jobs.store.log import Entry, Header
from jobs.store.manifest import FILE_NAME, FORMAT_VERSION, Manifest, fingerprint_of, minor_release
from jobs.store.parts import UNREADABLE, Footer, Part, encode_part, open_parquet
from jobs.store.run import WORK, Run
from jobs.store.schema import SCHEMA, schema_of, to_batch
from jobs.store.tally import TALLY_COLUMNS, Tally
from prompt_utils.errors import RowError, SettingsError
from prompt_utils.redaction import redact, redact_urls, without_secrets

if TYPE_CHECKING:
    from jobs.reader.layout import Input
    from jobs.reader.rows import Row

_SCHEMA = schema_of(SCHEMA.names[: SCHEMA.names.index("failed_in") + 1])
_FRAME = struct.Struct("<QQ")  # In a journal: a length and a CRC-32, then an Arrow record batch.
_MOST_SAMPLES = 100_000
_ROWS_SAMPLED = 100  # To see whether the input holds its pictures or names them.
_HUNYUAN, _CHAT, _DIFFUSERS = ("omni", "native"), ("transformers", "vllm"), ("diffusers",)
# A run holds only its model's name, so a fine-tune that is named otherwise goes unnoticed.
_POSITIONED_EDITORS = r"(qwen.?image|longcat).*edit"
_REASONING_MODELS = r"oss|reason|think|magistral|qwq|\br1\b|glm.?(4\.[1-9]|[5-9]|z1)|minimax|kimi"


class Version1Run(Run):
    hashes_its_inputs = False

    @classmethod
    def from_fields(cls, directory: Store, fields: dict[str, Any]) -> "Version1Run":
        settings, asked = (
            {key: without_secrets(v) if key.endswith(".options") else v for key, v in fields[name].items()}
            for name in ("settings", "asked")
        )
        contents = settings.pop("data.contents")
        asked.pop("data.contents", None)
        code = {name: minor_release(version) for name, version in fields["versions"].items()}
        written = directory.stat(FILE_NAME)
        kept = ("fingerprint", "platform", "versions", "input_rows", "rows", "samples", "data")
        manifest = Manifest(
            format_version=1,
            id=fingerprint_of([fields["fingerprint"], fields["chunk_size"]]),  # The same for every upgrader.
            began=date.fromtimestamp(written.modified if written else time.time()).isoformat(),
            settings=settings,
            asked=asked,
            tiers=[Tier(0, 0, fields["chunk_size"], _MOST_SAMPLES)],
            code={fingerprint_of(code)[:8]: code},
            weights={},
            input_contents=contents,
            arguments=[redact(each) if ".options" in each else each for each in fields["arguments"]],
            working_directory=fields["working_directory"],
            command=redact(fields["command"]),
            **{name: fields[name] for name in kept},
        )
        return cls(directory, manifest)

    # Reading.

    @property
    def extras(self) -> Store:
        return self.directory / WORK

    def logged_chunks(self) -> list[str]:
        return [f"{int(name):06d}" for name in self.extras.names("claims")]

    def last_entry(self, chunk: str) -> tuple[int, Header | None]:
        sizes = (self.extras.stat(key) for key in self._journals(chunk))
        return sum(journal.size for journal in sizes if journal) - 1, None

    def _journals(self, chunk: str) -> list[str]:
        claim = f"claims/{int(chunk)}"
        folders = [f"{claim}/{holder}" for holder in self.extras.names(claim)]
        keys = [f"{folder}/{name}" for folder in folders for name in self.extras.names(folder)]
        return [key for key in keys if key.endswith(".journal")]

    def _logged(self, chunk: str, columns: list[str]) -> dict[int, pa.RecordBatch]:
        frames = (batch for key in self._journals(chunk) for batch in _frames(self.extras.get(key) or b""))
        return dict(enumerate(_with_columns(batch, columns) for batch in frames))

    def _footer(self, file: pq.ParquetFile) -> Footer:
        return Footer(self.manifest.id, 0, "", Tally())

    def _row_groups(self, file: pq.ParquetFile, rows: range, columns: list[str]) -> Iterator[pa.RecordBatch]:
        held = [name for name in columns if name in _SCHEMA.names]
        return (_with_columns(batch, columns) for batch in super()._row_groups(file, rows, held))

    def _decode(self, data: bytes) -> Part:
        with suppress(*UNREADABLE):
            file = open_parquet(pa.BufferReader(data))
            batches = list(self._row_groups(file, range(2**62), SCHEMA.names))
            return Part(self._footer(file)._replace(tally=Tally.total(map(Tally.of, batches))), batches)
        return Part(is_damaged=True)

    def inspect_part(self, chunk: str, *, thoroughly: bool = False) -> PartSummary | None:
        """Its footers lack the counts of tokens and cut replies, so their columns are read."""
        if not thoroughly:
            with suppress(*UNREADABLE):
                file, seen = self.directory.open(self.part_key(chunk))
                with file:
                    batches = self._row_groups(open_parquet(file), range(2**62), list(TALLY_COLUMNS))
                    return PartSummary(seen.version, tally=Tally.total(map(Tally.of, batches)))
        return super().inspect_part(chunk, thoroughly=True)

    # Whether this release gives the same results.

    def upgrade_obstacles(self, *, accept_new_code: bool) -> list[str]:
        settings = self.manifest.settings
        modality, bot_task = settings["modality"], settings["bot_task"]
        engines = {stage: settings.get(f"{stage}.engine") for stage in ("ar", "dit")}

        def runs(stage: str, on: tuple[str, ...], named: str = "") -> bool:
            return engines[stage] in on and bool(re.search(named, settings[f"{stage}.model"], re.IGNORECASE))

        certain = {
            "HunyuanImage-3 was given another system prompt than its checkpoint names": (
                any(runs(stage, _HUNYUAN) for stage in engines)
                and (modality, bot_task) == ("text2img", "think_recaption")
                and "ar.system_prompt" not in settings
            ),
            "an input picture's noise depended on its batch mates": (
                runs("ar", ("omni",)) and modality.startswith("img")
            ),
            "HunyuanOCR was given another prompt than Tencent's": runs("ar", _CHAT, "hunyuan.?ocr"),
            "the text encoder lacked its pictures' positions": runs("dit", _DIFFUSERS, _POSITIONED_EDITORS),
        }
        possible = {
            "a reasoning model may have had another prompt, and its thought left in its answer": (
                runs("ar", _CHAT, _REASONING_MODELS)
            ),
            "ar.choices may have been weighed before the answer began": (
                runs("ar", _CHAT) and "ar.choices" in settings
            ),
            "a PEFT adapter may have had the wrong strength": (
                runs("dit", _DIFFUSERS, "flux") and "dit.lora" in settings
            ),
            "a checkpoint stored in float32 or NF4 was computed in float32": self.manifest.platform != "cpu"
            and any(runs(s, ("transformers", "diffusers")) and f"{s}.dtype" not in settings for s in engines),
        }
        lines = [f"  {reason}" for reason, applies in certain.items() if applies]
        if not lines and not accept_new_code and any(possible.values()):
            lines = [f"  {reason}" for reason, applies in possible.items() if applies]
            lines += ["If that is not so for this model, accept_new_code=true goes on."]
        return lines

    def other_input(self, data: Mapping[str, Any], input: "Input") -> str | None:
        """Its records name no picture or thought, so the one hash of its whole input has to tell."""
        manifest = self.manifest
        if earlier := Run.find_as_input(data["path"]):
            before = json.loads(self.directory.get(FILE_NAME) or b"")["input_samples"]
            is_paired_alike = before == input.source.samples or manifest.samples <= min(
                before, input.source.samples
            )
            is_same = earlier.manifest.fingerprint == manifest.input_contents and is_paired_alike
            return None if is_same else "it read another run, or another number of its samples"
        if not manifest.settings["modality"].startswith("img"):
            return None
        rows = input.read(range(_ROWS_SAMPLED))
        if os.path.isabs(data["path"]) and any(p.stamp() is None for row in rows for p in row.images):
            root = next(
                place for place in (Path(data["path"]), *Path(data["path"]).parents) if place.is_dir()
            )
            is_same = (
                digest_files([root / file.name for file in input.source.files]) == manifest.input_contents
            )
            return (
                None if is_same else "the files that hold its pictures have changed. Finish it on those first"
            )
        for setting in ("path", "image_root"):
            before, now = manifest.data[setting], data[setting]
            has_moved = before and now and not os.path.exists(before) and Path(before).name == Path(now).name
            if before != now and not has_moved:
                return f"its pictures came from data.{setting}={before}"
        return None

    def misread(self, row: "Row") -> str | None:
        if not row.messages:
            return None
        fields = {name.strip().lower(): value for name, value in json.loads(row.source).items()}
        if row.messages[0]["content"] in (fields.get("system"), fields.get("system_prompt")):
            return "it was generated without its system turn, which data.system_column=none leaves out"
        is_beside_prompt = fields.get("prompt") and fields.get("messages")
        has_both = is_beside_prompt or fields.get("conversations") or fields.get("conversation")
        if has_both and self.manifest.data["prompt_column"] is None:
            return "it was generated from its prompt alone, which data.prompt_column can still ask for"
        has_own_seed = row.seed is not None and self.manifest.data["seed_column"] is None
        if dropped := [*row.chat_fields, *["seed"] * has_own_seed]:
            return f"it was generated without its {', '.join(dropped)}, which data.prompt_column leaves out"
        if row.images and "<image>" in row.source:
            return "it was generated with <image> as text"
        return None

    # Upgrading.

    def upgrade(self, input: "Input", share: Callable[[Mapping[str, Callable[[], Any]]], Any]) -> None:
        """Every file is written again with today's columns. It is safe to interrupt, and to do twice."""
        self._require_no_workers()
        share({f"upgrade-{self.manifest.id}-{self._written()}": partial(self._upgrade, input)})

    def _written(self) -> str:
        manifest = self.directory.stat(FILE_NAME)
        return fingerprint_of(manifest and manifest.identity)

    def _require_no_workers(self) -> None:
        for name, lease in self.extras.stats("workers").items():
            with suppress(ValueError):
                worker = json.loads(self.extras.get(f"workers/{name}") or b"")
                is_here = worker["machine"].split()[0] == socket.gethostname()
                is_fresh = time.time() - lease.modified < worker["lease_seconds"]
                if is_fresh and (not is_here or psutil.pid_exists(worker["pid"])):
                    raise SettingsError(
                        f"An older genbatch is still at work on {self.directory}. Stop it, or let it finish."
                    )

    def _upgrade(self, input: "Input") -> None:
        from tqdm import tqdm

        seen = self.directory.stat(FILE_NAME)
        if seen is None or not isinstance(Run.find(self.directory), Version1Run):
            return
        new = Run(self.directory, replace(self.manifest, format_version=FORMAT_VERSION))
        new.logs.make_folder()
        whole = replace(self.manifest, rows=self.manifest.input_rows, samples=_MOST_SAMPLES)
        for chunk in tqdm(list(replace(self, manifest=whole).grid), "Upgrading", unit=" files", disable=None):
            self._upgrade_chunk(new, chunk, input)
        _copy_tree(self.scores, new.scores)
        self.directory.replace(FILE_NAME, new.manifest.encode(), seen)
        for folder in ("claims", "workers", "scores", "judges"):
            self.extras.delete_tree(folder)

    def _upgrade_chunk(self, new: Run, chunk: Chunk, input: "Input") -> None:
        key = self.part_key(chunk.name)
        part, seen = self.load_part(chunk.name)
        if seen and (part.is_damaged or not new.load_part(chunk.name)[0].is_damaged):
            return  # It will be made again, or an interrupted upgrade has done it.
        records = self.chunk_table(chunk, SCHEMA.names)
        if not len(records):
            return
        batch = _with_hashes(records, input, next(iter(self.manifest.code)))
        if seen:
            footer = Footer(new.manifest.id, 0, "", Tally.of(batch))
            self.directory.replace(key, encode_part(pa.Table.from_batches([batch]), footer), seen)
        else:
            header = Header("release", "", "", 0, len(batch), Tally.of(batch))
            new.log(chunk.name).create(0, Entry(header, batch))


def score_page(folder: Store, block: int) -> list[tuple[tuple[int, int], str, float | None, str | None]]:
    """The scores that version 1 kept for a block: each key, its sample's digest, and a score or an error."""
    with suppress(ValueError):  # There is none, or it is damaged.
        marks = json.loads(folder.get(f"{block:06d}.json") or b"")["marks"]
        return [((row, sample), digest, score, error) for row, sample, digest, score, error in marks]
    return []


def _copy_tree(source: Store, target: Store) -> None:
    for key in source.walk() if source.names() else ():
        target.make_folder(key.rpartition("/")[0])
        target.put(key, source.get(key) or b"")


def _frames(journal: bytes) -> Iterator[pa.RecordBatch]:
    """As far as they are whole: a killed worker may have torn the last."""
    start = 0
    while start + _FRAME.size <= len(journal):
        length, checksum = _FRAME.unpack_from(journal, start)
        frame = journal[start + _FRAME.size : (start := start + _FRAME.size + length)]
        if not 0 < length == len(frame) or zlib.crc32(frame) != checksum:
            return
        yield pa.ipc.read_record_batch(pa.py_buffer(frame), _SCHEMA)


def _with_columns(batch: pa.RecordBatch, columns: list[str]) -> pa.RecordBatch:
    schema = schema_of(columns)
    arrays = [batch[f.name] if f.name in batch.schema.names else pa.nulls(len(batch), f.type) for f in schema]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _with_hashes(records: pa.Table, input: "Input", code_hash: str) -> pa.RecordBatch:
    """The rows have been compared with their records. Today's pictures are taken to be the ones used."""
    from jobs.reader.hashing import input_hash, pictures_of, pictures_stamp

    stored = records.to_pylist()
    rows = {row.index: row for row in input.read(range(stored[0]["row"], stored[-1]["row"] + 1))}
    for record in stored:
        record["code_hash"] = code_hash
        record["error"] = record["error"] and redact_urls(record["error"])
        if (row := rows.get(record["row"])) and record["error"] is None:
            record |= {"id": row.id, "source": row.source, "input_file": row.file, "input_page": row.page}
            with suppress(RowError):
                record["input_stamp"] = pictures_stamp(pictures_of(row, record["sample"]))
                record["input_hash"] = input_hash(row, record["sample"])
    return to_batch({name: [record[name] for record in stored] for name in SCHEMA.names})
