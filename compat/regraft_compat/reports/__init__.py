"""Reports: for a terminal, and as JSON, Markdown, JUnit and HTML."""
