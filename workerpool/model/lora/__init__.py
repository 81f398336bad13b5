"""LoRA adapters: their files, and the two ways in which one batch serves several."""
