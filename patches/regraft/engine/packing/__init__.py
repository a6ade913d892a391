"""Lay rows out as one sequence without padding, in which a shared prefix or image appears once."""
