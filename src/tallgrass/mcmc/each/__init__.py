"""One model over many data sets, and simulation-based calibration."""
