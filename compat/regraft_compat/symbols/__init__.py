"""What a dotted name means in a release, read with `ast`."""
