"""What `bench` times of attention, and the peers that it times beside it."""
