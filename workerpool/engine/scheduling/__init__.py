"""Which sequences hold blocks, and which run next. It touches no tensors, and the caller passes the time."""
