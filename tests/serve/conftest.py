import asyncio
import threading

import pytest

from jax_engine.core.config import EngineConfig
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.server import load_instance
from tests import vision
from tests.serve.admin.support import KEY
from tests.serve.rig import Rig, served
from tests.weights.adapters.support import write_adapter


@pytest.fixture(scope="session")
def server_loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(scope="session")
def load(tiny_folder):
    def load():
        sizes = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 64}
        instance = load_instance(EngineConfig(tiny_folder, kernel_backend="cpu", **sizes), ServerConfig())
        instance.engine.close()  # Each rig has its own.
        return instance

    return load


@pytest.fixture(scope="session")
def loaded(load):
    return load()


@pytest.fixture(scope="session")
def tunable(tiny_folder, tmp_path_factory):
    """In float32, with the adapter "tuned", and compiled for updates. A test that changes it must put it back."""
    modules = [f"tuned={write_adapter(tmp_path_factory.mktemp('tuned'))}"]
    sizes = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 16, "max_loras": 2}
    config = EngineConfig(tiny_folder, kernel_backend="cpu", dtype="float32", lora_modules=modules, **sizes)
    instance = load_instance(config, ServerConfig(admin_key=KEY, prefix_cache_scope="key"))
    instance.engine.close()
    return instance


def _load_with_images(folder, name, server):
    """In float32, as transformers' answers are."""
    sizes = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 32}
    config = EngineConfig(vision.write_model(folder, name), kernel_backend="cpu", dtype="float32", **sizes)
    instance = load_instance(config, server)
    instance.engine.close()
    return instance


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """An image is one crop, of a size that follows the image's. The callers of a key share the cache."""
    return _load_with_images(tmp_path_factory.mktemp("qwen"), "qwen3_5", ServerConfig(prefix_cache_scope="key"))


@pytest.fixture(scope="session")
def idefics(tmp_path_factory):
    """An image is several crops. Only requests with a salt share the cache."""
    return _load_with_images(tmp_path_factory.mktemp("idefics"), "idefics3", ServerConfig())


@pytest.fixture
def make_rig(server_loop, loaded):
    rigs = []

    def make(instance=loaded, **options):
        rigs.append(Rig(server_loop, instance, **options))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()


@pytest.fixture
def rig(make_rig):
    return make_rig()


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def real_server(tiny_folder, cache):
    with served(tiny_folder, cache, "--served-model-name", "tiny") as running:
        yield running
