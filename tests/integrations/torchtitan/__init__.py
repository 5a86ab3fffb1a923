"""Against the real torchtitan, on the CPU."""
