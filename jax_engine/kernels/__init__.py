"""The operations that the model is made of, and the back ends that implement them."""
