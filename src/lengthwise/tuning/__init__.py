"""`batch_seconds="auto"`: finding the largest budget that the real training step survives."""
