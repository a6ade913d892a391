"""Reports: for a terminal, and as JSON, Markdown, JUnit, HTML, SARIF and GitHub's annotations."""
