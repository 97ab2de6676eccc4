"""Which token is in which document, and on which rank. Nothing here knows an operator."""
