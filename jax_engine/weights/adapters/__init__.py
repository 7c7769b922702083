"""LoRA adapters: PEFT's files, the pytree that a notebook trains, and the factors that the engine multiplies by."""
