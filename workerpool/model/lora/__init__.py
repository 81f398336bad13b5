"""LoRA adapters: reading their files, and serving several in one batch."""
