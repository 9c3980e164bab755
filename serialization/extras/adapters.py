"""How a file names the room that it leaves for LoRA adapters, which is replaceable weights."""

DOWN = ".lora_A.weight"
"""After a layer's path in the transformers model: [rank, inputs]. An embedding's inputs are its
tokens."""

UP = ".lora_B.weight"
"""[outputs, rank]. The layer adds UP @ DOWN to its weight, so the adapter's scale is part of it."""

ROW_NORMS = ".row_norms"
"""After the path of the head or of an embedding, an object with the length of each of its rows, as
float32. PEFT saves those layers whole, and this shows whether they are still the model's own."""
