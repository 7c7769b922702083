"""A job on a table, whose output has the input's rows with their answers in further columns."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import IO, Any

from jax_engine.api.instance import ModelInstance
from jax_engine.api.pooler import read_pooler
from jax_engine.core.config import EngineConfig
from jax_engine.serve.batch.identity import JobIdentity, non_default
from jax_engine.serve.batch.input import open_input
from jax_engine.serve.batch.job import Summary, Usage, add_missing_rows
from jax_engine.serve.batch.output import OutputFile
from jax_engine.serve.batch.sources import SourceFolders
from jax_engine.serve.batch.tables.cells import Cells, Kind
from jax_engine.serve.batch.tables.destination import open_destination
from jax_engine.serve.batch.tables.embedding_task import EmbeddingTask
from jax_engine.serve.batch.tables.files import read_table, write_table
from jax_engine.serve.batch.tables.options import FileOptions, RowOptions
from jax_engine.serve.batch.tables.progress import encode_row, stored_answers
from jax_engine.serve.batch.tables.prompts import PromptColumns
from jax_engine.serve.batch.tables.runner import RowRunner
from jax_engine.serve.batch.tables.table import Table
from jax_engine.serve.batch.tables.task import Task, check_schema, check_unused
from jax_engine.serve.config import ServerConfig
from jax_engine.text.transformers_tokenizer import TransformersTokenizer

_ERROR_COLUMN = "error"


def run_table_job(
    input: str,
    output: str,
    files: FileOptions,
    options: RowOptions,
    engine: EngineConfig,
    server: ServerConfig,
    defaults: Mapping[str, Any],
) -> Summary:
    """`defaults` are sampling options."""

    def answer(instance: ModelInstance, job: JobIdentity) -> Iterator[Usage]:
        task.start(instance, job.date)
        return _answer_rows(job, table, task, RowRunner(instance, task, engine.seed), destination.progress)

    def write(file: IO[bytes]) -> None:
        write_table(file, formats[1], table, added, stored_answers(destination.progress.path, added))
        source.check_unchanged()

    formats = files.formats(input, output)
    check_schema(options)
    with open_input(input, output) as source:
        digest = source.digest()
        check_header = partial(PromptColumns, options)
        table = read_table(source, formats, files, check_header)
        if not table.count:
            raise ValueError(f"{input} has no rows")
        check_header(table.columns)
        sources = SourceFolders.open(engine)
        task = _task(options, table.columns, sources, engine, server, defaults)
        added = _added_columns(task, options.output_prefix or "", table.columns)
        settings = {**defaults, **non_default(files), **non_default(options)}
        settings |= {"input_format": formats[0], "output_format": formats[1]}
        with open_destination(output) as destination:
            job = JobIdentity.of(digest, sources, engine, server, settings).continuing(destination.progress.stored_job)
            if summary := destination.earlier_summary(job):
                return summary
            summary = add_missing_rows(job, sources, engine, destination.progress, "row", table.count, answer)
            destination.finish(write, summary)
            return summary


def _task(
    options: RowOptions,
    columns: Collection[str],
    sources: SourceFolders,
    engine: EngineConfig,
    server: ServerConfig,
    defaults: Mapping[str, Any],
) -> Task | EmbeddingTask:
    tokenizer = TransformersTokenizer(engine.tokenizer or engine.model, sources.tokenizer.path)
    if pooler := read_pooler(engine, sources.model, tokenizer):
        if pooler.task == "score":
            raise ValueError(
                f"{engine.model} scores pairs, and takes no table; use JSONL lines for /v1/rerank or /score"
            )
        return EmbeddingTask(options, columns, defaults)
    model_names = () if options.prompt_template else server.served_model_name or (engine.model,)
    return Task(options, columns, tokenizer, server.chat_settings, defaults, model_names)


def _added_columns(task: Task | EmbeddingTask, prefix: str, columns: Collection[str]) -> dict[str, Kind]:
    if _ERROR_COLUMN in task.kinds:
        raise ValueError(f"the schema's field {_ERROR_COLUMN!r} has the name of a column of ours; rename the field")
    added = {prefix + name: kind for name, kind in task.kinds.items()}
    added[prefix + _ERROR_COLUMN] = "text"
    check_unused(added, columns, "--output-prefix")
    return added


def _answer_rows(
    job: JobIdentity, table: Table, task: Task | EmbeddingTask, runner: RowRunner, progress: OutputFile
) -> Iterator[Usage]:
    numbers: dict[int, int] = {}  # of the rows that have no answer yet, by position

    def rows() -> Iterator[tuple[int, Cells]]:
        for position, (number, cells) in islice(enumerate(table.rows(task.needed)), progress.rows, None):
            numbers[position] = number
            yield position, cells

    for answers in runner.answers(rows(), lambda: progress.is_backed_up):
        table.input.check_unchanged()
        for position, answer in answers:
            number = numbers.pop(position)
            error = {"message": f"{table.unit} {number}: {answer.error}"} if answer.error else None
            cells = [*map(answer.cells.get, task.kinds), answer.error]
            progress.add(position, encode_row(job, position, cells, error), error)
            generated = answer.cells.get("num_generated_tokens", 0)
            tokens = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": generated}
            yield Usage(tokens, answer.cells.get("finish_reason") == "length")
        progress.flush()
