"""Speculative decoding: drafters guess, a pace decides what is worth verifying, and the scheduler verifies."""
