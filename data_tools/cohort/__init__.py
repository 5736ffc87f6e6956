"""Readers that turn a cohort table, a BIDS directory, or an ADNI or OASIS download into one `Cohort`."""
