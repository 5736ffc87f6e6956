"""Registration to the template, quality control and intensity normalisation."""
