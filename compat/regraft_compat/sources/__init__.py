"""A release's files: from an index, a git ref or a local path, through a cache."""
