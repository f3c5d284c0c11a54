"""Layer, RMS, batch, instance and group norms, with the work around them."""
