"""What a project's source uses from upstream, and under which conditions."""
