"""Questions put to releases: pins, scan, history and cap."""
