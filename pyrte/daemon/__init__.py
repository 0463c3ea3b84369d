"""The node daemon: it wires a job up, watches its ranks, carries their output, and ends the job."""
