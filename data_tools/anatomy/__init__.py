"""Anatomical labels, segmentations, regional volumes, the template and the atlas."""
