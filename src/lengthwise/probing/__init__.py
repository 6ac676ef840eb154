"""Running other people's models on the side: `Call`, `Sandbox` and `Observer`."""
