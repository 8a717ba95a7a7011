"""The logic and the panel of BrainShift."""
