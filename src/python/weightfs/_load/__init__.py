"""Opening checkpoints, and copying their tensors into memory of a framework."""
