"""What `lengthwise inspect` finds out about a corpus."""
