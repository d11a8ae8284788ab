"""Compares all-reduces as an inference engine calls them, with PEs that share one Hopper GPU."""
