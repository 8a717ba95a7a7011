"""The logic and the panel of ContourMap."""
