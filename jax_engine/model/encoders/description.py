"""An image encoder as data, and what a family supplies to read one from a checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from jax_engine.kernels.interface import Fusion, Normalization
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.weight_names import Spelling, Table

ENCODER = "image_encoder"  # the encoder's path in the decoder
CHANNELS = 3


class Patches(NamedTuple):
    """How a square of pixels becomes the input of the first matrix."""

    size: int  # in pixels
    channels_last: bool = False  # Otherwise the channel varies slowest, as in a convolution's weights.
    frames: int = 1  # The encoder also takes video, and sees an image as this many equal frames.
    centred: bool = False  # The encoder itself maps the processor's range of 0 to 1 onto -1 to 1.
    has_norms: bool = False  # before and after that matrix

    @property
    def inputs(self) -> int:
        return CHANNELS * self.frames * self.size**2


class Positions(NamedTuple):
    """The learned position embedding.

    "nearest" and "bilinear" stretch a square table with this side over the crop. "axes" adds a row of one table for
    the patch's column to a row of another for its row, and each has `side` rows.
    """

    kind: Literal["nearest", "bilinear", "axes"]
    side: int
    interleaved: bool = False  # The rows of the two axes' tables take turns. Otherwise the column's table is first.


class GridRope(NamedTuple):
    """RoPE over a patch's row and column, which each turn half of a head."""

    theta: float
    # The head's first half is a whole RoPE for the column, and its second one for the row. Otherwise the halves of the
    # head are paired, and each has the row's features before the column's.
    by_axis: bool = False


class Projector(NamedTuple):
    """How the patches of a token become its features. The steps run in the order of the fields."""

    final_norm: bool  # of each patch
    averages: bool  # Otherwise the patches are joined end to end.
    scale: float = 1
    standardizes: bool = False  # It subtracts a learned mean, and multiplies by a learned scale.
    norm: Normalization | None = None  # of the token
    has_gains: bool = True  # in that norm
    is_mlp: bool = False  # There are two matrices with biases and GELU between them, and not just one matrix.


@dataclass(frozen=True)
class ImageEncoding:
    """The sizes and options of a vision transformer, and how the decoder treats its tokens."""

    patches: Patches
    merge: int  # A token stands for a square with this many patches on a side.
    positions: Positions
    width: int
    depth: int
    heads: int
    head_size: int
    attention_scale: float
    mlp_width: int
    mlp_fusion: Fusion
    norm: Normalization
    projector: Projector
    rope: GridRope | None = None
    bias: bool = True  # in the first matrix and in the layers
    head_norms: bool = False  # on queries and keys, and without gains on values
    output_norms: bool = False  # on what attention and the MLP add to the residual stream
    clips: bool = False  # Each of the layers' matrices has learned bounds on its inputs and on its outputs.
    # The decoder's layers in which a crop's tokens see each other.
    two_way_layers: Literal["none", "window", "all"] = "none"
    lifts_window: bool = False  # They do so even beyond the window. The kernels cannot, so a crop must fit in it.
    # For each of the decoder's RoPE frequencies, the axis that turns it: 0 for time, 1 for row and 2 for column.
    rope_axes: tuple[int, ...] = ()
    padding_token: int | None = None  # what the decoder's per-layer embedding looks up at an image token

    def __post_init__(self) -> None:
        if self.rope and self.head_size % 4:
            raise ValueError(f"vision_config in config.json gives heads of {self.head_size}, which 4 must divide")

    @property
    def token_patches(self) -> int:
        return self.merge**2

    @property
    def token_pixels(self) -> int:
        """The side of the square that a token stands for."""
        return self.merge * self.patches.size


class Tower(NamedTuple):
    """Everything that the engine knows about one family's image encoder."""

    # It takes the whole config.json, and the decoder's config after its defaults are applied.
    describe: Callable[[ConfigFields, ConfigFields], ImageEncoding]
    weight_names: Callable[[ImageEncoding], Table]
    pattern: str  # a regular expression that is found in the name of each of its tensors


def vision_config(config: ConfigFields, defaults: Mapping[str, object]) -> ConfigFields:
    place = "vision_config in config.json"
    if config.values.get("vision_config") is None:
        raise ValueError("config.json has no vision_config")
    return ConfigFields({**defaults, **ConfigFields(config.values["vision_config"], place).values}, place)


def even_head_size(width: int, heads: int) -> int:
    if width % heads:
        raise ValueError(f"the {heads} heads of vision_config in config.json must divide its hidden_size {width}")
    return width // heads


def grid_theta(vision: ConfigFields, default: float) -> float:
    """The base of the frequencies. Configs from before transformers named this RoPE "axial" call it the default."""
    rope = ConfigFields(vision.values.get("rope_parameters") or {}, f"rope_parameters of {vision.place}")
    rope.choice("rope_type", dict.fromkeys(("axial", "default")), "axial")
    return rope.number("rope_theta", vision.number("rope_theta", default))


def _spellings(names: Mapping[str, str | Spelling]) -> dict[str, Spelling]:
    return {path: Spelling(name) if isinstance(name, str) else name for path, name in names.items()}


def names_under(prefixes: Sequence[str], names: Mapping[str, str | Spelling]) -> Table:
    """A table of weight names from one that is relative to the encoder, and to each of the checkpoint's prefixes."""
    spellings = _spellings(names)
    return {f"{ENCODER}.{path}": [each.with_prefix(start) for start in prefixes] for path, each in spellings.items()}


def layer_names(prefix: str, depth: int, layer: Mapping[str, str | Spelling]) -> dict[str, str | Spelling]:
    """Repeats one layer's names for each layer."""
    return {
        f"layers.{index}.{path}": spelling.with_prefix(f"{prefix}.{index}.")
        for index in range(depth)
        for path, spelling in _spellings(layer).items()
    }
