"""All that differs between models in a worker."""
