"""The `torch.distributed` backend, written on the package's plain calls."""
