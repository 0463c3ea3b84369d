"""The control plane's protocols, and the sockets that carry them."""
