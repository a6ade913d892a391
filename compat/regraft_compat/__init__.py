"""The compatibility harness. It reads upstream releases and never imports torch or runs their code."""
