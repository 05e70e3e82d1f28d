"""Other programs' files of tensors. Each module reads one into a `Checkpoint`, and writes one."""
