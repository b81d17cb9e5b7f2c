"""From one matrix's floats to its bytes."""
