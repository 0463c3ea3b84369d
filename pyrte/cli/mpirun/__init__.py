"""The command lines of Open MPI's mpirun and Hydra's mpiexec. Loaded only for what is not pyrte's own."""
