"""Getting a model onto a device and up to speed."""
