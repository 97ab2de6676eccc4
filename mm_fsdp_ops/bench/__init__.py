"""Measurements beside peers, for the `bench` and `plan` commands."""
