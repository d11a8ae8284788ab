"""The programs that the PEs run, one for each side of the comparison."""
