"""Says which of TRL's trainers regraft leaves as they are."""
