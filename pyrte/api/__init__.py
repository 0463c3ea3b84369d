"""What programs call: the parts of pyrte.MPI that are not on a hot path, and pyrte's own functions."""
