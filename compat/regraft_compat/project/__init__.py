"""What a project says about itself: its requirements, its configuration and its pins."""
