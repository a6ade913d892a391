"""Make TRL's GRPO trainer act on the options in `regraft.controls`."""
