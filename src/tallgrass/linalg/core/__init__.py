"""What the operations of linear algebra are built from: the mergeable summary, products and small algebra."""
