"""Commissioning after AAPM TG-132: digital phantoms with known motion, run through this installation.

`shapes`, `phantoms`, `deformations` and `scans` define the truth. They are closed formulas in numpy, and use none of
the engine's resampling, fields or masks, so that a fault in those cannot cancel out.
"""
