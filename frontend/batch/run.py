"""One run: find what the output lacks, and only then start the engine and fill it in."""

import contextlib
import functools
import os
import stat
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from typing import Any

import msgspec
from msgspec.structs import replace

from tercet.checkpoints.files import hub_cache
from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import EngineError, InvalidRequestError, TercetError
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.api.config import ApiConfig
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.responder import Responder
from tercet.frontend.api.served import ANY_MODEL, ServedModel
from tercet.frontend.batch import lines, records, version_1
from tercet.frontend.batch.fingerprint import (
    Fingerprint,
    adapter_digests,
    chat_settings,
    files_digest,
    fingerprint,
    hub_commit,
    model_digest,
)
from tercet.frontend.batch.media import is_recording
from tercet.frontend.batch.options import BatchConfig, BatchError
from tercet.frontend.batch.output import VERSION, Output, Stamp
from tercet.frontend.batch.rows import Input, Row, route_of
from tercet.frontend.batch.tables import TableInput, open_input
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.task import Task
from tercet.frontend.engine.window import as_completed
from tercet.frontend.tasks.speech.options import SpeechOptions
from tercet.frontend.terminal import progress_bar, say, start_engine

# With one of these, a text that is too long is cut and not refused. The routes that take a query always cut.
TRUNCATING_FIELDS = ("truncate_prompt_tokens", "truncate", "truncation", "query")

Start = Callable[[EngineConfig], AbstractContextManager[Engine]]


def run_batch(
    config: BatchConfig,
    engine: EngineConfig,
    api_config: ApiConfig,
    params: SamplingParams,
    start: Start = start_engine,
    speech: SpeechOptions | None = None,
) -> bool:
    """Return whether every row has a result."""
    _refuse_to_overwrite(config.input_file, config.output_file)
    with contextlib.closing(open_input(config)) as rows:
        read_input = functools.partial(BatchRun, config, rows, engine, api_config, params, speech or SpeechOptions())
        batch = read_input(VERSION)  # first, so that a refused input leaves no empty output
        with contextlib.closing(Output(config.output_file, config.format)) as output:
            output.read()
            if output.version == 1 and isinstance(rows, TableInput):
                rows.read_as_version_1()
            counts_as_auto = _names_what_auto_was(engine, output)
            if output.version == 1 or counts_as_auto:
                batch = read_input(output.version, counts_as_auto)
            batch.plan(output)
            with batch.engine(start) if batch.needs_model else contextlib.nullcontext() as running:
                if running is not None:
                    batch.check_engine(running, output)
                began = time.monotonic()
                try:
                    batch.run(running, output)
                finally:
                    say(batch.summary(output, time.monotonic() - began))
            return not batch.count(output.failed)


def _refuse_to_overwrite(source: str, name: str) -> None:
    read = os.fstat(sys.stdin.fileno()) if source == "-" else os.stat(source)
    with contextlib.suppress(OSError):  # there is no such file yet
        written = os.fstat(sys.stdout.fileno()) if name == "-" else os.stat(name)
        if stat.S_ISREG(written.st_mode) and os.path.samestat(written, read):
            raise BatchError("The output is the same file as the input. Choose another output.")


def _names_what_auto_was(engine: EngineConfig, output: Output) -> bool:
    """Whether the output was begun with dtype "auto", and the flag now only spells out the type that it came to."""
    if engine.dtype != (output.dtype or "float32"):
        return False
    model = model_digest(replace(engine, dtype="auto"))
    digests = {model, *adapter_digests(engine, model).values()}
    return any(Fingerprint.parse(stamp.fingerprint).model in digests for stamp in output.finished.values())


class BatchRun:
    """The constructor reads the input once, for its ids and fingerprints. `run` reads it again, as room comes free."""

    def __init__(
        self,
        config: BatchConfig,
        rows: Input | TableInput,
        engine: EngineConfig,
        api_config: ApiConfig,
        params: SamplingParams,
        speech: SpeechOptions,
        version: int,
        counts_as_auto: bool = False,
    ):
        self._version = version
        self._old_defaults: version_1.Defaults | None = None
        self.needs_model = False
        self.engine_config = engine
        # These hold for all rows. Of a model on the hub, the first two are known only once it is downloaded.
        self._files: str | None = None
        self._commit: str | None = None
        self._max_model_len = engine.max_model_len
        self._dtype: str | None = None
        self._has_auto_dtype = engine.dtype == "auto" or counts_as_auto  # any other is in the fingerprint
        self._has_results_without_dtype = False
        self._may_be_cut: set[str] = set()  # the ids of rows to embed or rank that are cut to fit the model
        self._config, self._rows, self._api_config = config, rows, api_config
        self._model = model_digest(replace(engine, dtype="auto") if counts_as_auto else engine)
        self._adapters = adapter_digests(engine, self._model)
        self._defaults: Json = msgspec.to_builtins(params, str_keys=True)  # only those that were set
        self._params, self._speech = params, speech
        self._speech_defaults: Json = self._defaults | msgspec.to_builtins(speech)
        self._chat_settings = {"raw": True} if config.raw else chat_settings(api_config)
        self._stamps: dict[str, Stamp] = {}  # of every row, by id
        self._faults: dict[str, str] = {}
        self._nameless: dict[int | None, str] = {}  # by line, the ids given to lines too broken to have one
        self._pending: set[str] = set()
        self._earlier = self._tokens = 0
        nameless, models = [], set()
        speech_flags = msgspec.to_builtins(speech).keys() - {"prompt"}
        for row in rows:
            speech_flags = set() if is_recording(row.fields) else speech_flags
            if not row.fault:
                models.add(str(row.fields.get("model", "")))
            if row.id is None:
                nameless.append(row)
            else:
                self._add(row.id, row)
        for row in nameless:  # last, so that a broken line never takes a good one's id
            name = str(row.line)
            while name in self._stamps:
                name = f"line-{name}"
            self._nameless[row.line] = name
            self._add(name, row)
        if not self._stamps:
            raise BatchError(f"{rows.name} has no rows.")
        if speech_flags:
            raise BatchError(f"--{min(speech_flags).replace('_', '-')} is for recordings, and {rows.name} has none.")
        if models and models.isdisjoint(
            [*ANY_MODEL, *self._adapters, *(api_config.served_model_name or [engine.model])]
        ):
            asked = min(models)[:200]
            raise BatchError(
                f"The rows ask for {asked!r}. If {engine.model} is to answer, add --served-model-name {asked}"
            )

    def plan(self, output: Output) -> None:
        self._keep_to_commit(output)
        self._keep_to_dtype(output)
        self._files = files_digest(self.engine_config)
        self._check_results(output)
        for id_ in self._stamps:
            if id_ in output.finished:
                self._earlier += 1
            elif id_ not in output.failed or self._runs_again(id_, output.failed[id_]):
                self._pending.add(id_)
        self.needs_model = any(id_ not in self._faults for id_ in self._pending)

    @contextlib.contextmanager
    def engine(self, start: Start) -> Iterator[Engine]:
        """Records that name no type have what "auto" then was on this device, which only the engine knows."""
        with start(self.engine_config) as engine:
            dtype = version_1.other_dtype(self.engine_config, engine.info) if self._has_results_without_dtype else None
            if dtype is None:
                yield engine
                return
        say(f"{self._config.output_file} was begun in {dtype}, so the model is loaded again in that type.")
        with start(replace(self.engine_config, dtype=dtype)) as engine:
            yield engine

    def check_engine(self, engine: Engine, output: Output) -> None:
        """Before any row runs: the engine has what was planned for, and what only it knows fits the old results."""
        config, planned = self.engine_config, self._files
        self._files = files_digest(config)
        if planned not in (None, self._files) or adapter_digests(config, self._model) != self._adapters:
            raise BatchError("The model's files changed while it loaded. Run the same command again.")
        with hub_cache(config.download_dir):
            self._commit = hub_commit(config.model, config.revision)
        self._max_model_len = engine.info.max_model_len
        if self._has_auto_dtype:
            self._dtype = engine.info.dtype
        self._check_results(output)

    def _keep_to_commit(self, output: Output) -> None:
        """A run goes on with the commit that it began with, even if the branch on the hub has moved since."""
        for id_, old in output.finished.items():
            if old.commit and id_ in self._stamps and not self._changes(id_, old):
                self.engine_config = replace(self.engine_config, revision=old.commit)
                return

    def _keep_to_dtype(self, output: Output) -> None:
        """And with the number type that it began with, even if "auto" is another on this machine."""
        if self.engine_config.dtype != "auto" or not output.finished:
            return
        if output.dtype is None:
            self._has_results_without_dtype = True
        else:
            self.engine_config = replace(self.engine_config, dtype=output.dtype)

    def _runs_again(self, id_: str, failure: Stamp) -> bool:
        has_moved = failure.line != self._stamps[id_].line
        return self._config.retry_errors or has_moved or bool(self._changes(id_, failure))

    def _check_results(self, output: Output) -> None:
        for id_, old in output.finished.items():
            if id_ in self._stamps and (changes := self._changes(id_, old)):
                raise BatchError(self._why_refused(id_, changes))

    def _changes(self, id_: str, old: Stamp) -> list[str]:
        """What a row's record came from that is no longer the same."""
        now = Fingerprint.parse(self._stamps[id_].fingerprint)
        now = replace(now, files=self._files, max_model_len=self._max_model_len)
        return Fingerprint.parse(old.fingerprint).differences(now)

    def _completed(self, stamp: Stamp) -> Stamp:
        """With what holds for all rows."""
        whole = replace(Fingerprint.parse(stamp.fingerprint), files=self._files)
        return replace(stamp, fingerprint=str(whole), commit=self._commit, dtype=self._dtype)

    def _note_limit(self, stamp: Stamp) -> None:
        """For a result that another `max_model_len` would change."""
        stamp.fingerprint = str(replace(Fingerprint.parse(stamp.fingerprint), max_model_len=self._max_model_len))

    def run(self, engine: Engine | None, output: Output) -> None:
        # The old errors go before any new record comes, so that no id is ever there twice.
        if stale := {id_ for id_ in output.failed if id_ in self._pending or id_ not in self._stamps}:
            output.drop(stale)
        total = len(self._stamps)
        with (
            progress_bar(engine, total, total - len(self._pending)) as advance,
            contextlib.closing(self._records(engine)) as ended,
        ):
            for row, stamp, record in ended:
                if row.metadata is not None:
                    record["metadata"] = row.metadata
                output.append(record, self._completed(stamp))
                advance()
        if self._pending:
            raise BatchError(f"{self._rows.name} changed while it ran. Run the same command again.")

    def count(self, stamps: dict[str, Stamp]) -> int:
        return sum(id_ in self._stamps for id_ in stamps)

    def summary(self, output: Output, seconds: float) -> str:
        done = [stamp for id_, stamp in output.finished.items() if id_ in self._stamps]
        failed = self.count(output.failed)
        text = (
            f"Rows: {len(done):,} finished, {failed:,} failed. "
            f"Truncated inputs: {sum(stamp.truncated for stamp in done):,}. "
            f"Cut-off outputs: {sum(stamp.cut_off for stamp in done):,}."
        )
        if self._earlier:
            text += f" Finished earlier: {self._earlier:,}."
        if self._tokens:
            text += f" {self._tokens:,} tokens in {seconds:,.1f} s, {self._tokens / seconds:,.0f} a second."
        if output.first_error:
            text += f"\nThe first failure: {output.first_error[:500]}"
        elif failed:
            text += "\nCorrect the failed rows, or add --retry-errors, to run them again."
        if left := len(self._stamps) - len(done) - failed:
            text += f"\nStopped with {left:,} to go." + " Run the same command to resume." * output.resumable
        return text

    def _add(self, id_: str, row: Row) -> None:
        if other := self._stamps.get(id_):
            hint = ""
            if id_ in (str(row.line), str(other.line)):
                hint = " A line without a custom_id has its number as one."
            if isinstance(self._rows, TableInput):
                hint = " Name another --id-column, or give it '' to number the rows."
            raise BatchError(f"Lines {other.line} and {row.line} have the same id, {id_!r}. Each needs its own.{hint}")
        self._stamps[id_] = self._stamp(row)
        if row.fault:
            self._faults[id_] = row.fault
        if self._version == 1 or any(map((self._defaults | row.fields).get, TRUNCATING_FIELDS)):
            self._may_be_cut.add(id_)

    def _stamp(self, row: Row) -> Stamp:
        is_chat = row.is_text or "messages" in row.fields or route_of(row.fields.get("url")) == "responses"
        chat = self._chat_settings if is_chat else {}
        if row.fields.keys() & {"query", "queries", "text_1"} and "chat_template" in self._chat_settings:
            chat = {"chat_template": self._chat_settings["chat_template"]}  # a reranker's pairs go through it
        fields = lines.with_defaults(row, self._defaults_for(row), lines.FINGERPRINTED_NAMES)
        model = self._adapters.get(str(fields.get("model")), self._model)
        return Stamp(self._version, fingerprint(chat | fields, model), row.line)

    def _why_refused(self, id_: str, changes: list[str]) -> str:
        new = self._stamps[id_]
        cause = f"its {' and '.join(changes)} changed."
        if id_ in self._faults:
            cause = f"its row has broken since: {self._faults[id_]}"
        elif id_ == str(new.line) and "prompt" in cause:
            cause += " (Without a custom_id, a row's id is its line number.)"
        return (
            f"{self._config.output_file} has a result for {id_!r}, but {cause} "
            "Undo the change, delete that record to run it again, or choose another output."
        )

    def _pending_rows(self) -> Iterator[tuple[Row, Stamp]]:
        """One that has changed since it was planned is left out, and stays pending."""
        if not self._pending:
            return
        for row in self._rows:
            row.id = row.id or self._nameless.get(row.line)
            if row.id in self._pending and self._stamp(row) == self._stamps[row.id]:
                self._pending.remove(row.id)
                yield row, self._stamps[row.id]

    def _records(self, engine: Engine | None) -> Generator[tuple[Row, Stamp, Json], None, None]:
        """Each pending row with its record, as it ends."""
        if engine is None:  # only faults are left
            for row, stamp in self._pending_rows():
                yield row, stamp, records.failure(self._config.format, row, InvalidRequestError(row.fault))
            return
        if engine.info.speech:
            from tercet.frontend.tasks.speech.transcriber import Transcriber

            Transcriber(engine, b"", self._params, self._speech)  # a wrong flag would fail each row by itself
        model = ServedModel(engine, self._api_config)
        if self._version == 1:
            self._old_defaults = version_1.Defaults(engine, self._api_config)
        tasks = (self._row_task(model, row, stamp) for row, stamp in self._pending_rows())
        with contextlib.closing(as_completed(engine, tasks)) as outcomes:
            for outcome in outcomes:
                yield outcome.result()

    def _row_task(self, model: ServedModel, row: Row, stamp: Stamp) -> Task[tuple[Row, Stamp, Json]]:
        format = self._config.format
        info = model.engine.info
        try:
            responder = self._responder(model, row)
            row.fields = {}  # its images are large, and no longer needed
            result = yield from responder.task()
        except EngineError:  # no fault of the row's, so it gets no record
            raise
        except TercetError as error:
            return row, stamp, records.failure(format, row, error)
        summary = responder.summary(result, info)
        self._tokens += summary.num_generated_tokens
        stamp.truncated = summary.truncated
        stamp.cut_off = summary.cut_off
        if summary.met_the_limit or (info.pooling and row.id in self._may_be_cut):
            self._note_limit(stamp)
        return row, stamp, records.success(format, row, responder, result, info.model_type)

    def _responder(self, model: ServedModel, row: Row) -> Responder[Any]:
        if row.fault:
            raise InvalidRequestError(row.fault)
        if row.fields.get("stream"):
            raise InvalidRequestError("A batch cannot stream. Leave stream out.")
        as_chat = row.is_text and bool(model.template) and not self._config.raw
        fields = lines.with_defaults(row, self._defaults_for(row))
        if self._old_defaults is not None:
            fields = self._old_defaults.for_row(row, as_chat) | fields
        return lines.prepare(model, fields, as_chat, self._config.format)

    def _defaults_for(self, row: Row) -> Json:
        return self._speech_defaults if is_recording(row.fields) else self._defaults
