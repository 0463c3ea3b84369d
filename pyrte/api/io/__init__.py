"""MPI-IO behind MPI.File, which imports it at the first use."""
