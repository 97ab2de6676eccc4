"""Other libraries' trainers."""
