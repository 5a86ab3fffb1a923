"""Against the real megatron-core: on the GPU if there is one, and otherwise on the CPU."""
