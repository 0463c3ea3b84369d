"""The ways in which a job starts: here, on several hosts, or in a Slurm step."""
