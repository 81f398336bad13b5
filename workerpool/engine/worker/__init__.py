"""The worker process and its loop, for any engine."""
