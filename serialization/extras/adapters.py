"""How a file names the room that it leaves for LoRA adapters, which is replaceable weights."""

DOWN = ".lora_A.weight"
"""After a layer's path in the transformers model: [rank, inputs]."""

UP = ".lora_B.weight"
"""[outputs, rank]. The layer adds UP @ DOWN to its weight, so the adapter's scale is part of it."""
