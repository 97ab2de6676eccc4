from mm_fsdp_ops.cli import main

main()
