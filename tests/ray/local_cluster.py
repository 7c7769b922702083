"""The Ray Data example on a real local Ray with two workers. Run it with `.ci/ray`, which takes the network away."""

import json
import os
import runpy
import socket
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import ray

from jax_engine import SamplingParams
from jax_engine.ray import Generate

ROOT = Path(__file__).parents[2]


@pytest.fixture
def cluster():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray may probe cloud metadata addresses; use .ci/ray"
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    with tempfile.TemporaryDirectory() as folder:  # pytest's own would be too long for the path of a socket.
        sizes = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 2**27}
        ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=folder, **sizes)
        ray.data.DataContext.get_current().wait_for_min_actors_s = 120  # Or the first to start might take every row.
        yield
        ray.shutdown()


def test_two_workers_give_the_python_apis_answers(cluster, tiny_folder, tiny_llm, tmp_path, monkeypatch):
    class Signed(Generate):
        def __call__(self, batch):
            return super().__call__(batch) | {"worker": [os.getpid()] * len(batch["id"])}

    checked_options = [{"seed": 1}, {"seed": 2**62 + 1, "max_tokens": 3}, {"temperature": 0.0, "stop": ["e", "zz"]}]
    # It takes two of the example's batches to reach both workers. Only the rows that are checked have long answers.
    row_options = [{"max_tokens": 1} if id % 25 else checked_options[id % 3] for id in range(1200)]
    rows = [{"id": id, "prompt": f"Row {id}", "sampling_params": params} for id, params in enumerate(row_options)]
    rows[7]["prompt"] = "x" * 2000
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr("jax_engine.ray.Generate", Signed)
    monkeypatch.setattr("sys.argv", ["ray_data.py", *map(str, [tiny_folder, tmp_path / "in.jsonl", tmp_path / "out"])])
    runpy.run_path(str(ROOT / "examples/ray_data.py"))

    written = [json.loads(line) for path in (tmp_path / "out").iterdir() for line in path.read_bytes().splitlines()]
    written.sort(key=lambda row: row["id"])
    assert [row["id"] for row in written] == list(range(len(rows)))
    assert len({row["worker"] for row in written}) == 2
    assert "maximum context length" in written.pop(7)["__inference_error__"]
    assert not any(row["__inference_error__"] for row in written)
    checked = [row for row in written if row["id"] % 25 == 0]
    params = [SamplingParams(**{"temperature": 0.7, "max_tokens": 64, **row_options[row["id"]]}) for row in checked]
    results = tiny_llm.generate([row["prompt"] for row in checked], params, use_tqdm=False)
    for row, result in zip(checked, results, strict=True):
        answer = result.outputs[0]
        assert (row["generated_text"], row["generated_tokens"]) == (answer.text, answer.token_ids)
        assert row["num_generated_tokens"] == len(answer.token_ids)


def test_a_schemas_fields_become_columns_even_where_a_whole_batch_failed(cluster, tiny_folder, tmp_path):
    properties = {"mood": {"enum": ["glad", "sad"]}, "flags": {"type": "array", "items": {"const": 1}, "maxItems": 2}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    options = {"model": tiny_folder, "prompt_template": "About {name}", "json_schema": schema}
    names = [None, None, "Ann", None, "Bo", "Cy"]
    table = ray.data.from_items([{"id": id, "name": name} for id, name in enumerate(names)], override_num_blocks=1)
    workers = ray.data.ActorPoolStrategy(size=1)
    answers = table.map_batches(Generate, fn_constructor_kwargs=options, batch_size=2, compute=workers)
    answers.materialize().write_parquet(str(tmp_path / "out"))
    rows = pq.read_table(tmp_path / "out").sort_by("id").to_pylist()
    assert [bool(row["__inference_error__"]) for row in rows] == [name is None for name in names]
    for row in rows:
        assert {name: row[name] for name in properties if row["name"]} == json.loads(row["generated_text"] or "{}")
