"""One adapter for each way of writing a model. Nothing else knows the libraries apart."""
