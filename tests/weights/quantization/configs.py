"""Makes the quantization_config of a test."""


def group_of(targets=("Linear",), **weights):
    usual = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}
    return {"targets": list(targets), "weights": usual | weights}


def compressed(*groups, **keys):
    named = {f"group_{index}": group for index, group in enumerate(groups or [group_of()])}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": named} | keys


def with_one_value_changed(config):
    """Every copy of the config in which one value, at any depth, is of some other type."""
    yield from (None, True, -1, 1.5, "", "x", [], [[]], {}, {"x": []})
    if isinstance(config, dict):
        for key, value in config.items():
            yield from (config | {key: changed} for changed in with_one_value_changed(value))
