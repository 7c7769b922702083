import shutil

import pytest

from tests.serve.admin.support import KEY, upload
from tests.serve.http.web import Web
from tests.serve.rig import Rig


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The server's --admin-dir, which each test finds empty. Its parent is the tests' too."""
    folder = tmp_path_factory.mktemp("operator") / "admin"
    folder.mkdir()
    return folder


@pytest.fixture(scope="module")
def shared_rig(server_loop, tunable, folder):
    rig = Rig(server_loop, tunable, admin_key=KEY, admin_dir=str(folder), api_key=["ann", "bob"])
    yield rig
    rig.close()


@pytest.fixture
def rig(shared_rig, folder, tiny_folder):
    """Each test finds it awake, with its first weights and adapter, and nothing in its cache."""
    yield shared_rig
    shared_rig.release()
    instance = shared_rig.instance
    for name in set(instance.adapters.names()) - {"tuned"}:
        instance.adapters.unload(name)
    with Web(shared_rig.url, KEY) as admin:
        upload(admin, (tiny_folder / "model.safetensors").read_bytes()).raise_for_status()
        admin.post("/wake_up").raise_for_status()
    instance.weight_version = 0
    shared_rig.wait_until_empty()
    shutil.rmtree(folder)
    folder.mkdir()


@pytest.fixture
def web(rig):
    with Web(rig.url, "ann") as web:
        yield web


@pytest.fixture
def admin(rig):
    with Web(rig.url, KEY) as admin:
        yield admin
