"""What `verify` and `doctor` check of attention."""
