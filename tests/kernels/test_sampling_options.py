"""The sampling options are listed in the plan, the kernels' interface, the C++ and the self-check, which must agree."""

import re

import numpy as np

from jax_engine.core.plan import PLAIN_ROW, ROW
from jax_engine.kernels.check import sampling as trial
from jax_engine.kernels.cpu.sources import FOLDER
from jax_engine.kernels.interface import SamplingOptions


def test_the_native_struct_has_the_fields_of_a_row_in_order():
    """The kernel casts the rows' bytes to the struct, so a difference would shift the options in silence."""
    (body,) = re.findall(r"struct SamplingOptions \{(.*?)\};", (FOLDER / "calls.h").read_text(), re.DOTALL)
    types = {"float": np.float32, "int32_t": np.int32, "uint32_t": np.uint32}
    declared = [(name, types[kind]) for kind, names in re.findall(r"(\w+) (.*);", body) for name in names.split(", ")]
    assert np.dtype(declared) == ROW
    assert SamplingOptions._fields == ROW.names


def test_the_self_check_varies_every_option_and_has_rows_that_leave_it_neutral():
    options = trial._options(np.random.default_rng(0), 1000)
    for name, column in options._asdict().items():
        assert column.dtype == ROW[name], name
        if column.dtype == np.float32:
            assert column[0] == PLAIN_ROW[name][0] and len(set(column)) > 1, name
