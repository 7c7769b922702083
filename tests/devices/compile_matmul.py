"""Compiles the matmul for each card, in each stored form and at real models' shapes, and reads its machine code."""

import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_engine.kernels.gpu.backend import GpuBackend
from jax_engine.kernels.gpu.matmul import multiply, packing
from jax_engine.kernels.interface import Dispatch, Fusion, Matrices
from jax_engine.kernels.quantized import Quantized, along_outputs
from tests.devices import abstract
from tests.kernels.matrices import encoded, quantized

Shape = jax.ShapeDtypeStruct
GATED = Fusion("silu", gated=True)
CLAMPED = Fusion("clamped_swiglu", gated=True, limit=7)
CAPPED = Fusion("soft_cap", limit=30)
TOP = 4  # experts for each token

# The options of `quantized`. Any other form is a key of FORMATS.
INTEGERS = {"int4": {}, "awq": {"group": 128, "scales": jnp.float32, "zeros": True}, "int8": {"bits": 8}}


def packed(form, outputs, inputs, fusion=Fusion(), experts=(), bias=False):  # noqa: B008
    def matrix(width):
        if form == "bfloat16":
            return Shape((*experts, width, inputs), jnp.bfloat16)
        one_row = np.random.default_rng(0), (1, inputs)
        row, _ = quantized(*one_row, **INTEGERS[form]) if form in INTEGERS else encoded(*one_row, form)
        return along_outputs(lambda array: Shape((*experts, width, array.shape[1]), array.dtype), row)

    biases = tuple(Shape((*experts, width), jnp.float32) for width in outputs if bias)
    pack = jax.vmap(packing.pack) if experts else packing.pack
    return jax.eval_shape(pack, Matrices(tuple(map(matrix, outputs)), biases, fusion))


def compile_product(name, tokens, weights, dtype=jnp.bfloat16, batch_invariant=False, disassemble=False):
    """Gives the operations that XLA launches, and the kernels. A dense product's results are joined again."""

    def product(card, inputs, weights, rows):
        backend, inputs = GpuBackend(card, batch_invariant), inputs.astype(dtype)
        if isinstance(rows, Dispatch):
            return backend.grouped_linear(inputs, weights, rows)
        return jnp.concatenate(backend.linear(inputs, weights, rows), axis=1)

    arrays = jax.tree.leaves(weights.weights)
    is_stack = arrays[0].ndim == 3 + isinstance(weights.weights, Quantized)
    dispatch = Dispatch(Shape((TOP * tokens,), jnp.int32), Shape(arrays[0].shape[:1], jnp.int32))
    shapes = Shape((tokens, weights.inputs), jnp.bfloat16), weights, dispatch if is_stack else Shape((), jnp.int32)
    program, kernels = abstract.compile_for(name, product, *shapes, disassemble=disassemble)
    entry = program.as_text().partition("\nENTRY")[2]
    operations = re.findall(r"(?m)^ +(?:ROOT )?%\S+ = .*? ([a-z-]+)\(", entry)
    free = {"parameter", "constant", "bitcast", "get-tuple-element", "tuple"}
    return [operation for operation in operations if operation not in free], kernels


PRODUCTS = {
    "int4 qkv of SmolLM2 for 24 requests": (24, packed("int4", (960, 320, 320), 960), {}),
    "awq down for 64 requests": (64, packed("awq", (4096,), 14336), {}),
    "capped int8 head of one row": (1, packed("int8", (151936,), 896, CAPPED), {"dtype": jnp.float32}),
    "bfloat16 gate-up of width 2880": (16, packed("bfloat16", (2880, 2880), 2880, GATED, bias=True), {}),
    "gpt-oss's experts in prefill": (4096, packed("int4", (2880, 2880), 2880, CLAMPED, (32,), bias=True), {}),
    "batch-invariant bfloat16 prefill": (2304, packed("bfloat16", (576,), 1536), {"batch_invariant": True}),
    "awq experts in prefill": (4096, packed("awq", (1408, 1408), 2048, GATED, (60,), bias=True), {}),
    "17 GB of bfloat16 experts": (24, packed("bfloat16", (4096,), 8192, Fusion("relu_squared"), (256,)), {}),
    "gpt-oss's MXFP4 experts": (24, packed("MXFP4", (2880, 2880), 2880, CLAMPED, (32,), bias=True), {}),
    "NVFP4 down for 64 requests": (64, packed("NVFP4", (4096,), 14336), {}),
    "Q5_K experts in prefill": (4096, packed("Q5_K", (1408, 1408), 2048, GATED, (60,), bias=True), {}),
}


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("card", abstract.GPUS)
def test_a_product_is_one_launch_whose_blocks_have_their_registers(card, product, monkeypatch, capfd):
    plans, choose = [], multiply.choose_plan
    monkeypatch.setattr(multiply, "choose_plan", lambda *arguments: plans.append(choose(*arguments)) or plans[0])
    tokens, weights, options = PRODUCTS[product]
    launches, (kernel,) = compile_product(card, tokens, weights, **options)
    assert launches == ["custom-call"]
    assert kernel.spilled_bytes == 0
    assert "Performance Loss" not in capfd.readouterr().err
    tiles = plans[0].tiles
    assert kernel.registers * 128 * (tiles.threads + 1) * tiles.blocks <= 2**16
    if plans[0].moves_registers:  # With fewer to share out, a thread would wait for them for ever.
        assert kernel.registers == 168


@pytest.mark.parametrize("card", ["H100"])
def test_cublas_reads_plain_weights_in_one_launch(card):
    launches, kernels = compile_product(card, 512, packed("bfloat16", (960, 320, 320), 960))
    assert len(launches) == 1
    assert not any(kernel.is_mosaic for kernel in kernels)


@pytest.mark.parametrize("form", ["int4", "Q6_K"])
@pytest.mark.parametrize("card", ["H100"])
def test_embedding_copies_no_quantised_table(card, form):
    shapes = Shape((16,), jnp.int32), packed(form, (128256,), 2048)
    program, _ = abstract.compile_for(card, lambda _, ids, table: packing.rows(ids, table), *shapes)
    assert program.memory_analysis().temp_size_in_bytes < 2**20


def inner_loop(code):
    """The opcodes of the shortest loop that multiplies: those from a label to a branch back to it."""
    lines = re.findall(r"(?m)^(\.L\w+):|^\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+ )?(\w+)([^;]*);", code)
    labels = {label: place for place, (label, _, _) in enumerate(lines) if label}
    loops = [
        Counter(opcode for _, opcode, _ in lines[labels[target] : end + 1] if opcode)
        for end, (_, opcode, operands) in enumerate(lines)
        if opcode == "BRA"
        for target in re.findall(r"\.L\w+", operands)
    ]
    return min((loop for loop in loops if loop["HGMMA"]), key=Counter.total)


@pytest.mark.parametrize(
    ("form", "bound"), [("int4", 200), ("FP8_BLOCK", 280), ("MXFP4", 320), ("NVFP4", 430), ("Q4_K", 350), ("Q6_K", 410)]
)
@pytest.mark.parametrize("card", ["H100"])
def test_a_lane_unpacks_128_weights_in_few_instructions(card, form, bound):
    """In the inner loop of Llama-3.1-8B's down product at decode, whose steps are the shortest.

    Unpacking is every instruction but the tensor cores', those that wait or branch, and those of the uniform datapath,
    which work out descriptors and barriers. So it takes in the scaling, and the loads from shared memory with their
    addresses. The whole loop has a bound too. The copying thread's loop is in neither count.
    """
    _, (kernel,) = compile_product(card, 8, packed(form, (4096,), 14336), disassemble=True)
    assert "UTMALDG" in kernel.code
    assert kernel.spilled_bytes == 0
    loop = inner_loop(kernel.code)
    others = re.compile(r"HGMMA|WARPGROUP|SYNCS|NANOSLEEP|BAR|MEMBAR|FENCE|BRA|U[A-Z0-9]+")
    unpacking = sum(count for opcode, count in loop.items() if not others.fullmatch(opcode))
    weights = 8 * loop["HGMMA"]  # Each takes 64 by 16 of them from 128 lanes.
    print(f"for 128 weights: {128 * unpacking / weights} instructions to unpack, {128 * loop.total() / weights} in all")
    assert loop["HFMA2"] >= weights / 2, "this is not the loop that decodes"
    assert 128 * unpacking / weights <= bound
    assert 128 * loop.total() / weights <= bound + 100
