"""VibeVoice as plain torch modules. Activations are float32; only products and KV take a narrower type."""
