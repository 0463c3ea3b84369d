"""What a node is made of: CPUs, caches and network interfaces."""
