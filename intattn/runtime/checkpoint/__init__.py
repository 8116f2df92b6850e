"""From a float checkpoint, wherever it is kept, to integer tensors."""
