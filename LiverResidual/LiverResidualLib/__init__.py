"""The logic and the panel of LiverResidual."""
