"""Only the admin key changes a server, and it reads files only inside the operator's folder."""

import os
import shutil

import pytest

from jax_engine.serve.config import ServerConfig
from jax_engine.serve.generated import vllm_inference_pb2 as pb
from jax_engine.serve.http.admin_routes import admin_router
from tests.serve.admin.support import KEY, LOAD, refused, rpc_status
from tests.serve.grpc.clients import Caller
from tests.serve.http.web import GENERATE, Web, body_for
from tests.weights.adapters.support import write_adapter

ROUTES = [(method, route.path) for route in admin_router.routes for method in route.methods]
FOR_TENANTS = {"GetServerInfo", "GetModelInfo", "Abort", "ListLoras"}
RPCS = {method.name for method in pb.DESCRIPTOR.services_by_name["Control"].methods} - FOR_TENANTS


def statuses(rig, key):
    with Web(rig.url, key) as web:
        over_http = {web.request(method, path).status_code for method, path in ROUTES}
    return over_http | {rpc_status(Caller(rig, key).ask, rpc) for rpc in RPCS}


def test_no_other_key_makes_an_admin_call_and_the_admin_key_makes_no_other(rig, admin):
    assert len(ROUTES) == len(RPCS) == 7
    for key in (None, "ann", KEY[:-1]):
        assert statuses(rig, key) == {401, "UNAUTHENTICATED"}
    refused(admin.send_json(GENERATE, body_for(GENERATE)), 401)
    assert rpc_status(Caller(rig, KEY).generate) == "UNAUTHENTICATED"
    assert admin.get("/is_sleeping").json() == {"is_sleeping": False}


def test_a_server_with_no_keys_at_all_takes_no_admin_call(make_rig, tunable):
    assert statuses(make_rig(tunable), KEY) == {403, "PERMISSION_DENIED"}


def test_a_server_with_no_folder_reads_no_path_and_its_key_holds_behind_a_prefix(make_rig, tunable, tiny_folder):
    rig = make_rig(tunable, admin_key=KEY, root_path="/llm")
    with Web(rig.url, KEY) as admin, Web(rig.url) as anyone:
        assert "--admin-dir" in refused(admin.send_json("/update_weights", {"path": str(tiny_folder)}), 403)
        assert "--admin-dir" in refused(admin.send_json(LOAD, {"lora_name": "a", "lora_path": str(tiny_folder)}), 403)
        refused(anyone.post("/llm/sleep"), 401)
        assert anyone.ids()


def test_no_path_or_link_leads_out_of_the_folder(admin, folder, tiny_folder):
    outside = write_adapter(folder.parent / "admin-other")  # Its path begins with the folder's.
    shutil.copy(tiny_folder / "model.safetensors", outside)
    (folder / "link").symlink_to(outside)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        linked = shutil.copytree(outside, folder / f"linked-{name}", ignore=shutil.ignore_patterns(name, "model.*"))
        (linked / name).symlink_to(outside / name)
        (linked / "model.safetensors").symlink_to(outside / "model.safetensors")
    os.mkfifo(folder / "pipe")
    paths = [str(outside), "../admin-other", "link", "linked-adapter_config.json", "linked-adapter_model.safetensors"]
    for path in (*paths, "pipe", "missing", "a\0b"):
        assert "inside the server's --admin-dir" in refused(admin.send_json("/update_weights", {"path": path}))
        message = refused(admin.send_json(LOAD, {"lora_name": "new", "lora_path": path}))
        assert "inside the server's --admin-dir" in message

    (folder / "sharded").mkdir()
    index = '{"weight_map": {"a": "../../admin-other/model.safetensors"}}'
    (folder / "sharded/model.safetensors.index.json").write_text(index)
    assert "inside the server's --admin-dir" in refused(admin.send_json("/update_weights", {"path": "sharded"}))

    (folder / "latest").symlink_to(shutil.copytree(outside, folder / "inside"))
    (folder / "inside/adapter_2").mkdir()
    admin.send_json(LOAD, {"lora_name": "new", "lora_path": "latest"}).raise_for_status()
    admin.send_json("/update_weights", {"path": str(folder / "latest")}).raise_for_status()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"admin_key": "hunter2"}, "admin_key"),
        ({"admin_key": KEY, "api_key": [KEY]}, "must not be an api_key"),
        ({"admin_key": KEY, "kv_transfer_secret": KEY}, "must not be an api_key or the kv_transfer_secret"),
        ({"admin_dir": "."}, "needs admin_key"),
        ({"admin_key": KEY, "admin_dir": __file__}, "is not a folder"),
    ],
)
def test_unsafe_settings_are_refused_without_showing_the_key(settings, message):
    with pytest.raises(ValueError, match=message) as caught:
        ServerConfig(**settings)
    assert settings.get("admin_key", KEY) not in str(caught.value)
