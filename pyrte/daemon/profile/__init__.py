"""--profile: collecting the ranks' ledgers up the tree, and showing the result."""
