"""An output that Tercet 0.1 began is finished by its rules, so that all its records have one form.

Version 1 cut long texts to fit, left reasoning in the content, and wrote Parquet's cells as pyarrow gives them.
Its dtype "auto" was float32 on every CPU, and followed a GGUF file's float16 on a GPU.
"""

import os
from collections.abc import Collection, Iterator
from typing import Any

import msgspec

from tercet.checkpoints.adapters import base_model
from tercet.checkpoints.files import hub_cache
from tercet.checkpoints.gguf.locate import find_gguf
from tercet.core.config import EngineConfig
from tercet.core.protocol.messages import EngineInfo
from tercet.frontend.api.config import ApiConfig
from tercet.frontend.api.json_text import Json
from tercet.frontend.batch.output import Dtype
from tercet.frontend.batch.rows import Row, route_of
from tercet.frontend.batch.table_files import PARQUET_ROWS, ParquetTable, TableRow
from tercet.frontend.engine.handle import Engine
from tercet.frontend.inputs.chat.syntax import THINK


class Defaults:
    """What a row had to ask for in version 2, and got unasked in version 1."""

    def __init__(self, engine: Engine, config: ApiConfig) -> None:
        self._engine = engine
        self._template = config.read_template()
        self._names_a_parser = bool(config.reasoning_parser)

    def for_row(self, row: Row, as_chat: bool) -> Json:
        if self._engine.info.pooling:
            return {} if "truncation" in row.fields else {"truncate": True}
        is_chat = as_chat or "messages" in row.fields
        if is_chat and route_of(row.fields.get("url")) != "responses" and self._kept_reasoning(row.fields):
            return {"separate_reasoning": False}
        return {}

    def _kept_reasoning(self, fields: Json) -> bool:
        """Only <think> tags stayed in the content, and only without --reasoning-parser."""
        if self._names_a_parser:
            return False
        tools = fields.get("tools")
        template = self._engine.template(self._template, tools if isinstance(tools, list) else None)
        reasoning = template.reasoning if template else None
        if reasoning is None:
            return "reasoning_tags" not in fields
        own_tags = [reasoning.start, reasoning.end]
        return reasoning is THINK and fields.get("reasoning_tags", own_tags) == own_tags


def other_dtype(config: EngineConfig, info: EngineInfo) -> Dtype | None:
    """The type that "auto" was on this engine's device, if the engine has taken another."""
    if info.device == "cpu":
        return None if info.dtype == "float32" else "float32"
    if info.dtype == "bfloat16" and _is_float16_gguf(config):
        return "float16"
    return None


def _is_float16_gguf(config: EngineConfig) -> bool:
    from tercet.checkpoints.gguf.model import GGUFModel  # and numpy

    with hub_cache(config.download_dir):
        shards = find_gguf(*base_model(os.path.expanduser(config.model), config.revision))
        return bool(shards) and GGUFModel(shards).config["dtype"] == "float16"


class PlainParquetTable(ParquetTable):
    """A float32 is widened, and a map is a list of pairs."""

    int96_unit = "ns"

    def rows(self, wanted: Collection[str]) -> Iterator[TableRow]:
        line = 0
        with self._named_errors():
            for batch in self._file.iter_batches(PARQUET_ROWS, columns=list(wanted), use_threads=False):
                for cells in batch.to_pylist():
                    line += 1
                    yield TableRow(line, cells)


def cell_text(cell: Any) -> str:
    """Bytes inside a list are in base64, and a decimal may have an exponent."""
    if isinstance(cell, bytes):
        cell = cell.decode()
    if isinstance(cell, str):
        return cell.replace("\r\n", "\n")
    if cell is None or cell != cell:  # NaN
        return ""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return str(int(cell))
    if isinstance(cell, bool | list | dict):
        encoded = msgspec.json.encode(msgspec.to_builtins(cell, enc_hook=str))
        return msgspec.json.format(encoded, indent=0).decode()
    return str(cell)
