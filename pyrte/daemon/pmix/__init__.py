"""Serving Open MPI. libpmix has threads, a port and its own ways to fail, so its server is a process of its own."""
