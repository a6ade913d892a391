"""The training commands. `regraft --help` imports all of them, so none imports torch before it runs."""
