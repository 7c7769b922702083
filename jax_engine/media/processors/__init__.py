"""Each family's rule for resizing an image and spelling it in a prompt. `choose.py` is the way in."""
