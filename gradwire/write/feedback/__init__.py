"""`Encoder`: error feedback, and its saved state."""
