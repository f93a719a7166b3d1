"""Starting clusters and connecting to them."""
