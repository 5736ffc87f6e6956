"""The data of the viewer in `static/`. The browser samples the slices, so nothing is resampled here."""
