"""What proves the kernels: their speed beside the peers', and the data to run them on."""
