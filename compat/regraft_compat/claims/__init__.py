"""What can be true of a release, and how each verdict is reached and kept."""
