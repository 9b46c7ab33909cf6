"""Share training among ranks with DDP or FSDP."""
