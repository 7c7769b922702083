"""The limits on a request's images. Each is checked before any of them is decoded."""

MAX_IMAGE_BYTES = 64 * 2**20
MAX_IMAGE_PIXELS = 200_000_000  # A phone's largest photograph has 16,320 x 12,240.
MAX_SIDE = 65_535  # JPEG's own limit
MAX_REQUEST_BYTES = 512 * 2**20
MAX_REQUEST_PIXELS = 1_000_000_000  # Each image counts at its own size, or as it is resized if that is larger.
