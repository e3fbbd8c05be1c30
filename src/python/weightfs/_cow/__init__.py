"""Tensors that read a resident copy on a GPU, and that torch copies at their first write."""
