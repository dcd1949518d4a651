"""The back ends that train a transformers model: in one process, or sharded with FSDP2."""
