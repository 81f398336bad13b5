"""`workerpool check`, in the process that holds the model."""
