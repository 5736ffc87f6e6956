"""The reader of ADNI, from ADNI1 to ADNI4."""
