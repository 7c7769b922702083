"""Jobs on tables. The answers are compared with `LLM`'s, and the files are read back by csv, json and pyarrow."""

import csv
import datetime
import decimal
import io
import json
import os
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jax_engine import SamplingParams, StructuredOutputsParams
from tests import tiny

GREEDY = ("--temperature", 0, "--max-tokens", 5)
TEMPLATE = ("--prompt-template", "{name}: {review}")
ROWS = [
    {"id": "007", "name": "Café", "review": 'Fine, "really"; yes'},
    {"id": "12345678901234567890", "name": "{id}", "review": "Two\nlines"},
    {"id": "", "name": "-5", "review": "</s>"},
]
CLEAN = 'id,name,review\n007,Café,"Fine, ""really""; yes"\n12345678901234567890,{id},"Two\nlines"\n,-5,</s>\n'
NEW_COLUMNS = ["generated_text", "finish_reason", "num_generated_tokens", "error"]


def as_csv(rows, header=None, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header or list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def read(path, **dialect):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().splitlines()]
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **dialect))


def give(batch, content, input="csv", output="jsonl"):
    """Sets up a fresh job. The content is a file's text or bytes, or an Arrow table."""
    batch.input = batch.input.with_name(f"in.{input}")
    batch.output = batch.output.with_name(f"out.{output}")
    batch.output.unlink(missing_ok=True)
    if isinstance(content, pa.Table):
        pq.write_table(content, batch.input)
    else:
        batch.input.write_bytes(content.encode() if isinstance(content, str) else content)


def answer(batch, *flags, **dialect):
    status, said = batch.run(*flags)
    assert status == 0, said
    return read(batch.output, **dialect)


def chat_texts(llm, messages, system=(), **params):
    chats = [[*system, {"role": "user", "content": message}] for message in messages]
    results = llm.chat(chats, SamplingParams(**{"temperature": 0, "max_tokens": 5, **params}), use_tqdm=False)
    return [result.outputs[0].text for result in results]


@pytest.fixture(scope="module")
def expected(tiny_llm):
    return chat_texts(tiny_llm, [f"{row['name']}: {row['review']}" for row in ROWS])


@pytest.mark.parametrize("output", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("input", ["csv", "jsonl", "parquet"])
def test_every_column_and_the_order_are_kept(batch, expected, input, output):
    contents = {"csv": CLEAN, "jsonl": "\n".join(map(json.dumps, ROWS)), "parquet": pa.Table.from_pylist(ROWS)}
    give(batch, contents[input], input, output)
    rows = answer(batch, *TEMPLATE, *GREEDY)
    assert list(rows[0]) == [*ROWS[0], *NEW_COLUMNS]
    assert [{name: row[name] for name in ROWS[0]} for row in rows] == ROWS
    assert [row["generated_text"] for row in rows] == expected
    assert not any(row["error"] for row in rows)


def test_parquet_keeps_its_types_across_batches(batch, monkeypatch):
    monkeypatch.setattr("jax_engine.serve.batch.tables.parquet._MAX_BATCH_ROWS", 2)
    columns = {
        "prompt": pa.array(["a", None, "a"]).dictionary_encode(),
        "at": pa.array([1, None, 2**60], pa.timestamp("ns", "UTC")),
        "day": [datetime.date(2024, 2, 1)] * 3,
        "price": [decimal.Decimal("1.10")] * 3,
        "share": pa.array([0.1] * 3, pa.float32()),
        "nested": [{"raw": b"\xff", "list": [1, None]}] * 3,
    }
    table = pa.table(columns, metadata={"owner": "me"})
    give(batch, table, "parquet", "parquet")
    assert batch.run(*GREEDY)[0] == 0
    written = pq.read_table(batch.output)
    assert written.schema.metadata == table.schema.metadata
    assert written.select(list(columns)).equals(pq.read_table(batch.input))
    assert written["num_generated_tokens"].to_pylist() == [5, None, 5]
    give(batch, table, "parquet", "jsonl")
    row = answer(batch, *GREEDY)[0]
    assert [row[name] for name in list(columns)[1:]] == [
        *("1970-01-01 00:00:00.000000001Z", "2024-02-01", "1.10", 0.1),
        {"raw": "/w==", "list": [1, None]},
    ]


def test_a_schemas_fields_become_typed_columns(batch, tiny_llm, tmp_path):
    properties = {
        "mood": {"$ref": "#/$defs/mood"},
        "stars": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 5}, {"type": "null"}]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 1},
        "more": {"const": {"a": 1}},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    schema["$defs"] = {"mood": {"enum": ["glad", "sad"]}}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    flags = ("--prompt-template", "{review}", "--system-prompt", "Rate.", "--json-schema", tmp_path / "schema.json")
    give(batch, CLEAN, output="parquet")
    status, said = batch.run(*flags, *GREEDY)
    assert status == 1 and "line 2: the answer is not whole JSON, since max_tokens" in said

    rows = answer(batch, *flags, "--temperature", 0, "--max-tokens", 200)
    system = [{"role": "system", "content": "Rate."}]
    structure = StructuredOutputsParams(json=schema)
    texts = chat_texts(tiny_llm, [row["review"] for row in ROWS], system, max_tokens=200, structured_outputs=structure)
    assert [row["generated_text"] for row in rows] == texts
    assert [{name: row[name] for name in properties} for row in rows] == [
        json.loads(text) | {"more": '{"a": 1}'} for text in texts
    ]
    types = [pq.read_schema(batch.output).field(name).type for name in properties]
    assert types == [pa.string(), pa.int64(), pa.list_(pa.bool_()), pa.string()]


def test_a_cell_in_a_raw_template_cannot_spell_a_special_token(batch, tiny_llm):
    give(batch, "text\n</s>\n")
    (row,) = answer(batch, "--prompt-template", "<s>{{{text}}}", "--raw", *GREEDY)
    tokenizer = tiny_llm.get_tokenizer()
    tokens = [token for piece in ("<s>", *"{</s>}") for token in tokenizer.encode(piece)]
    (result,) = tiny_llm.generate({"prompt_token_ids": tokens}, SamplingParams(temperature=0, max_tokens=5))
    assert row["generated_text"] == result.outputs[0].text


def test_rows_without_a_template_are_requests_and_a_bad_one_fails_alone(batch, tiny_llm):
    give(batch, f"Prompt,temperature,seed,max_tokens\nHi,0.5,3,7\nHi,hot,,\n{'x' * 600},,,\n,,1,\nHi,,,\n")
    status, said = batch.run(*GREEDY)
    assert status == 0 and "2 answered, 3 failed" in said and "line 3: temperature" in said
    params = [SamplingParams(temperature=0.5, seed=3, max_tokens=7), SamplingParams(temperature=0, max_tokens=5)]
    first, last = (result.outputs[0].text for result in tiny_llm.generate(["Hi"] * 2, params, use_tqdm=False))
    rows = read(batch.output)
    assert [row["generated_text"] for row in rows] == [first, None, None, None, last]
    assert "maximum context length" in rows[2]["error"] and "nothing in 'Prompt'" in rows[3]["error"]


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (as_csv(ROWS, delimiter=";"), ()),
        (as_csv(ROWS, delimiter="\t", lineterminator="\r", quoting=csv.QUOTE_ALL), ()),
        (as_csv(ROWS, delimiter="^"), ("--delimiter", "^")),
        ("\ufeffReviews, March\nExported today\n,,\n" + CLEAN.replace("\n,-5", "\n\n,,\n,-5") + ",,\n", ()),
        ("sep=;\n" + as_csv([row | {"padding": ""} for row in ROWS], ["id", "Name ", "REVIEW", ""], delimiter=";"), ()),
        (CLEAN.replace("id,name,review\n007,Café,", "id, name, review\n007, Café, "), ()),
        (CLEAN.encode("cp1252"), ("--encoding", "cp1252")),
        (as_csv(ROWS, delimiter="\t").encode("utf-16"), ("--encoding", "utf-16")),
    ],
    ids=["semicolons", "tabs", "carets", "title and empty rows", "case and padding", "spaces", "cp1252", "utf-16"],
)
def test_a_table_as_people_save_it_gives_a_clean_ones_result(batch, expected, content, flags):
    give(batch, content)
    rows = answer(batch, *TEMPLATE, *GREEDY, *flags)
    assert [list(row.values())[:4] for row in rows] == [
        [*row.values(), text] for row, text in zip(ROWS, expected, strict=True)
    ]


@pytest.mark.parametrize(
    ("content", "reviews"),
    [("Review, final;\nid;review\n1;a\n", ["a"]), ("review\na\nb; review\nc\n", ["a", "b; review", "c"])],
    ids=["title", "cell"],
)
def test_text_that_spells_a_columns_name_is_not_the_header(batch, content, reviews):
    give(batch, content)
    assert [row.get("review") for row in answer(batch, "--prompt-template", "{review}", *GREEDY)] == reviews


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (CLEAN.encode("cp1252"), TEMPLATE, "--encoding"),
        (CLEAN.encode("utf-16-le"), TEMPLATE, "--encoding"),
        (CLEAN.replace("review", "text"), TEMPLATE, "needs the column 'review', but the table has 'id'"),
        (CLEAN, (), "no column prompt"),
        (CLEAN + "1,a,b, and c\n", TEMPLATE, "line 6 of"),
        (CLEAN + '1,a,"never closed\n2,a,b\n', TEMPLATE, "line 6 of"),
        (CLEAN.replace("id,", "name,", 1), TEMPLATE, "several columns named 'name'"),
        (CLEAN.replace("id,", "error,", 1), TEMPLATE, "--output-prefix"),
        ("id;Date, review, x;review\n1;a, b;c\n", ("--prompt-template", "{review}"), "--delimiter"),
        ("Review\n\nreview\na\n", ("--prompt-template", "{review}"), "could each be the header"),
        ("id,name,review\n", TEMPLATE, "has no rows"),
        ("prompt,tools\nHi,[]\n", (), "the column 'tools'"),
        (CLEAN, (*TEMPLATE, "--input-format", "parquet"), "cannot be read as Parquet"),
        (CLEAN, (*TEMPLATE, "--input-format", "jsonl"), "line 1 of"),
        (CLEAN, ("--input-format", "jsonl"), "is a request"),
        (CLEAN, ("--prompt-template", '{name} as {"a": 1}'), "a brace that is only text"),
        (CLEAN, (*TEMPLATE, "--json-schema", '{"type": "word"}'), "schema"),
    ],
    ids=count(),
)
def test_a_wrong_input_is_named_before_loading_and_leaves_no_file(batch, content, flags, cause):
    give(batch, content)
    status, said = batch.run(*flags)
    assert status and cause in said
    assert (batch.loads, list(batch.input.parent.iterdir())) == (0, [batch.input])


def test_a_job_in_which_everything_failed_does_not_block_the_corrected_one(batch):
    give(batch, f"prompt\n{'x' * 600}\n")
    assert "every row failed" in batch.run(*GREEDY)[1]
    assert batch.run("--top-p", 7)[0]
    batch.input.write_text("prompt\nHi\n")
    assert [row["error"] for row in answer(batch, *GREEDY)] == [None]

    give(batch, json.dumps({"prompt": "x" * 600}), "jsonl")
    assert "every line failed" in batch.run(*GREEDY)[1]
    batch.write([{"prompt": "Hi"}])
    assert [row["error"] for row in answer(batch, *GREEDY)] == [None]


def test_the_models_text_is_never_a_formula(batch):
    texts = ["=1+1", "+A1", "-2+A1", "@SUM(A1)", "\t=1", " =1", "a;=1", "a\r=1", "-2.5", "plain"]
    cells = [json.dumps({"structured_outputs": {"choice": [text]}}) for text in texts]
    give(batch, as_csv([{"prompt": "Hi", "sampling_params": cell} for cell in cells]), output="csv")
    assert [row["generated_text"] for row in answer(batch)] == [f"'{text}" for text in texts[:6]] + texts[6:]
    assert b',"a;=1",' in batch.output.read_bytes()  # Where Excel splits at semicolons, the quotes keep it whole.

    schema = {"properties": {"=name": {"const": "=1+1"}}, "required": ["=name"], "additionalProperties": False}
    give(batch, "prompt;formula\nHi;=A1\n", output="csv")
    (row,) = answer(batch, "--json-schema", json.dumps({"type": "object", **schema}), delimiter=";")
    assert (row["'=name"], row["formula"]) == ("'=1+1", "=A1")


@pytest.mark.parametrize("output", ["csv", "parquet"])
def test_a_stopped_job_ends_with_an_uninterrupted_ones_file(batch, output):
    def fail(result):
        if next(steps) == 30:
            raise RuntimeError("the device is lost")
        return result

    content = "prompt,max_tokens\n" + "".join(f"Row {at},{at * 5 % 9}\n" for at in range(40))
    give(batch, content, output=output)
    assert len(answer(batch, "--seed", 7)) == 40
    finished = batch.output.read_bytes()
    batch.output.unlink()
    steps = count()
    batch.after_step = fail
    assert "the device is lost" in batch.run("--seed", 7)[1] and not batch.output.exists()

    progress = batch.output.with_name(f"out.{output}.progress")
    stored = progress.read_bytes()[:-9]  # as a kill in the middle of a row leaves it
    progress.write_bytes(stored)
    assert "--seed was 7, and is now 8" in batch.run("--seed", 8)[1] and progress.read_bytes() == stored
    earlier = stored.count(b"\n")
    assert earlier and f"({earlier} done earlier)" in batch.run("--seed", 7)[1]
    assert batch.output.read_bytes() == finished and not progress.exists()


def test_a_finished_output_is_never_written_over(batch):
    give(batch, CLEAN, output="csv")
    answer(batch, *TEMPLATE, *GREEDY)
    finished = batch.output.read_bytes()
    assert "3 answered, 0 failed (3 done earlier)" in batch.run(*TEMPLATE, *GREEDY)[1]
    assert "--prompt-template was" in batch.run("--prompt-template", "{name}", *GREEDY)[1]
    batch.output.write_bytes(finished + b"my notes")
    assert "is not as jax-engine batch wrote it" in batch.run(*TEMPLATE, *GREEDY)[1]
    assert (batch.loads, batch.output.read_bytes()) == (1, finished + b"my notes")
    assert sorted(path.name for path in batch.input.parent.iterdir()) == [".out.csv.done", "in.csv", "out.csv"]


def test_reasoning_has_a_column_of_its_own(batch, tiny_llm):
    template = tiny.TEMPLATE.replace("assistant: ", "assistant: <think>")
    give(batch, "text\nHi\n")
    flags = ("--prompt-template", "{text}", "--chat-template", template, "--reasoning-parser", "deepseek_r1")
    (row,) = answer(batch, *flags, *GREEDY)
    prompt = "<s><|user|>user: Hi</s><|user|>assistant: <think>"
    (result,) = tiny_llm.generate(prompt, SamplingParams(temperature=0, max_tokens=5), use_tqdm=False)
    assert (row["generated_reasoning"], row["generated_text"]) == (result.outputs[0].text, "")


def test_a_table_can_be_written_to_a_pipe(batch, expected):
    give(batch, CLEAN)
    reading, writing = os.pipe()
    batch.output = f"/dev/fd/{writing}"
    with open(reading, encoding="utf-8", newline="") as pipe:
        with open(writing):
            assert batch.run(*TEMPLATE, *GREEDY)[0] == 0
        assert [row["generated_text"] for row in csv.DictReader(pipe)] == expected
