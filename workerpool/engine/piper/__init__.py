"""The Piper engine: small, for any CPU, and without torch."""
