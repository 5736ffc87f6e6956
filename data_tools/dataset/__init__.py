"""Prepared data: the scan cache, the TFRecords and the manifest."""
