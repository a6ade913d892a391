"""The three ways to accept a finding: a comment, a baseline file, and [[known]]."""
