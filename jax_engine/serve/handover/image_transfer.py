"""What a call does with images' features: an encoder worker holds them, and a language worker uses those it pulled."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.images import Image
from jax_engine.core.request.crops import PromptCrops
from jax_engine.core.request.types import Request
from jax_engine.serve.call import Call
from jax_engine.serve.handover.image_holds import image_key, with_features
from jax_engine.serve.handover.params import RemoteHold
from jax_engine.serve.handover.transfer import Handover
from jax_engine.serve.images import CallImages
from jax_engine.serve.preprocessor import RawRequest


def check_encodable(raw_request: RawRequest, images: CallImages, has_kv_transfer: bool) -> None:
    """Refuses a call that an encoder worker cannot answer."""
    role = "this is an encoder worker, which generates nothing"
    if has_kv_transfer or images.holds:
        field = "kv_transfer_params" if has_kv_transfer else "ec_transfer_params"
        raise InvalidRequestError(field, f"{field} is for a language worker, and {role}")
    if not images.returns_handles:
        routes = "/v1/chat/completions, /inference/v1/generate or vllm.Inference"
        raise InvalidRequestError(None, f"{role}; use a route that returns ec_transfer_params: {routes}")
    if not images.pending:
        raise InvalidRequestError(raw_request.prompt_field, f"{raw_request.prompt_field} has no image, and {role}")


def without_pulled_features(request: Request) -> Request:
    """The request to submit if the weights may have changed since its features were pulled."""
    if any(placed.crop.pixels is None for placed in request.crops.placed):
        message = "ec_transfer_params has a handle from before this worker's weights changed; send the image itself"
        raise InvalidRequestError("ec_transfer_params", message)
    crops = [placed._replace(crop=replace(placed.crop, features=None)) for placed in request.crops.placed]
    return replace(request, crops=PromptCrops(crops))


class EncodingCall:
    """One call's images, from before they are submitted until their features are held."""

    def __init__(self, handover: Handover, call: Call, images: Sequence[Image]) -> None:
        self._handover = handover
        self._call = call
        self._model = handover.store.model  # If the weights change from now on, the handles are stale from the start.
        self._indices: dict[str, list[int]] = defaultdict(list)  # by key
        for index, image in enumerate(images):
            self._indices[image_key(image)].append(index)
        self.distinct = [images[indices[0]] for indices in self._indices.values()]

    def hold(self, features: np.ndarray) -> None:
        """Takes the result of the request that encoded `distinct`."""
        handover = self._handover
        handles = handover.image_holds.add(self._call.tenant, with_features(self.distinct, features), self._model)
        self._call.ec_transfer_params = {
            key: RemoteHold(handover.holds.engine_id, handle).ec_params(indices)
            for (key, indices), handle in zip(self._indices.items(), handles, strict=True)
        }
