"""What calibration can try where plain int8 loses too much."""
