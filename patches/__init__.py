"""All knowledge of other libraries' internals. Import these modules as `mm_fsdp_ops.patches`."""
