"""Runs sentence-transformers for embeddings.py. Its arguments are a model, a variant and a connection's descriptor."""

import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version
from multiprocessing.connection import Connection

import torch
from sentence_transformers import SentenceTransformer, export_optimized_onnx_model


def open_model(name, variant, folder):
    if not variant.startswith("onnx"):
        return SentenceTransformer(name, device="cpu").to(torch.float64 if variant == "float64" else torch.float32)
    torch.set_num_threads(1)  # PyTorch then only pools, and its idle threads would spin on ONNX Runtime's cores.
    model = SentenceTransformer(name, device="cpu", backend="onnx")
    if variant == "onnx":
        return model
    # O2 has every fusion that keeps the accuracy. O3 approximates GELU.
    model.save(folder)
    export_optimized_onnx_model(model, "O2", folder)
    return SentenceTransformer(folder, device="cpu", backend="onnx", model_kwargs={"file_name": "onnx/model_O2.onnx"})


def main():
    name, variant, descriptor = sys.argv[1:]
    with Connection(int(descriptor)) as connection, tempfile.TemporaryDirectory() as folder, suppress(EOFError):
        model = open_model(name, variant, folder)
        packages = ("sentence-transformers", "transformers", "torch", "onnxruntime")
        connection.send(", ".join(f"{package} {version(package)}" for package in packages))
        while True:
            texts, batch_size = connection.recv()
            start = time.perf_counter()
            vectors = model.encode(texts, batch_size=batch_size, show_progress_bar=False)
            connection.send((time.perf_counter() - start, vectors.tolist()))


if __name__ == "__main__":
    main()
